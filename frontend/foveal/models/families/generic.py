"""Any other image-text model. Its processor gives the token counts and the pixels. An image is one unit."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from PIL import Image

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Size
from foveal.media.item import MAX_ROWS, MediaError, Plan
from foveal.media.options import BUDGET_KEYS, FLAG, Key, Stated, count_up_to, fixed, values_of
from foveal.media.transforms.processor import Measured, ModelSource, Processing, Question
from foveal.media.transforms.resize import PIXEL_KEYS
from foveal.models.families.base import Family, Planner, Planners, Settings
from foveal.models.families.resolution import OwnResolution
from foveal_shared.architecture import cannot_serve, takes_grids
from foveal_shared.config import Budget
from foveal_shared.messages import Grid, Span

_FIXED_BY_WEIGHTS = ("patch_size", "merge_size", "temporal_patch_size", "crop_size", "max_image_size")
_NOT_OPTIONS = ("disable_grouping", "image_seq_length", "max_pixels", "min_pixels")
_MAX_EDGE, _MAX_AREA = 4096, 2**25
_PHOTO = Size(3000, 4000)
_SAMPLES = (Size(160, 224), Size(700, 300))


class _Options(Struct, frozen=True):
    transform: Processing
    max_pixels: int | None


class _Images(Planner[Measured, _Options]):
    def __init__(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> None:
        declared = {name: _key(name, usual) for name, usual in values["options"].items()}
        self.keys = {**declared, **PIXEL_KEYS, **BUDGET_KEYS}
        self._values, self._tokenizer, self._source = values, tokenizer, source

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        """Pass the processor only what differs from its defaults. A dict such as `size` is passed whole."""
        given, usual = values_of(stated), self._values["options"]
        max_pixels, kwargs = given.pop("max_pixels", None), dict[str, Any]()
        for name in (name for name, value in given.items() if value != usual.get(name)):
            outer, _, inner = name.partition(".")
            siblings = {
                n.removeprefix(f"{outer}."): given.get(n, usual[n])
                for n in usual
                if n.startswith(f"{outer}.")
            }
            kwargs[outer] = siblings if inner else given[name]
        return _Options(Processing(self._source, msgspec.json.encode(kwargs, order="sorted")), max_pixels)

    def question(self, facts: Size, options: _Options) -> Question:
        return Question(options.transform, facts, options.max_pixels)

    def plan(self, facts: Measured, options: _Options) -> Plan:
        tile, tokens = self._values["tile"], facts.tokens
        if tile and list(facts.shape[-2:]) != tile:
            raise MediaError(
                f"would have tiles of {facts.shape[-2:]} under its options; the weights take {tuple(tile)}"
            )
        special = [place for place, token in enumerate(tokens) if token in self._tokenizer.special_tokens]
        start, end = special[0], special[-1] + 1
        before, after = (self._tokenizer.decode(list(ids), False) for ids in (tokens[:start], tokens[end:]))
        tokens = tokens[start:end]
        spans = self._spans(tokens, facts.patches)
        # Some of transformers' models squeeze away the axis of a single row, and then fail.
        if not 1 < (rows := sum(span.length for span in spans)) <= MAX_ROWS:
            raise MediaError(f"would have a token count of {rows}, and the limits are 2 and {MAX_ROWS}")
        return Plan(tokens, spans, (rows,), facts.transform, facts.nbytes, before=before, after=after)

    def budget(self, options: _Options) -> Budget:
        """The cost of a 12-megapixel photo, since only the processor knows its true limits."""
        (rows,) = self.plan(self.question(_PHOTO, options).answer(), options).unit_rows
        return Budget(rows, rows)

    def _spans(self, tokens: tuple[int, ...], patches: Size | None) -> tuple[Span, ...]:
        spans, place, row = [], 0, 0
        for token, run in groupby(tokens):
            length = len(list(run))
            if token == self._values["row_token"]:
                grid = None
                if patches and self._values["takes_grids"]:
                    grid = Grid(round(math.sqrt(length * patches.width / patches.height)))
                spans.append(Span(place, length, 0, row, grid))
                row += length
            place += length
        return tuple(spans)


class _WholeImages(_Images, OwnResolution[_Options]):
    """For a processor that makes no tiles of one size."""

    def within(self, options: _Options, pixels: int) -> _Options:
        """Any `size` of a caller's stands, since only the processor knows what its entries mean."""
        is_sized = "size" in msgspec.json.decode(options.transform.kwargs)
        return options if is_sized else replace(options, max_pixels=pixels)


def _key(name: str, usual: bool | int | float) -> Key:
    if name.partition(".")[0] in _FIXED_BY_WEIGHTS:
        return fixed(usual)
    if isinstance(usual, bool):
        return FLAG
    if isinstance(usual, float):
        return Key(Annotated[float, Meta(ge=0, le=1000)], "a number from 0 to 1000")
    return count_up_to(max(usual, _MAX_AREA) if usual > _MAX_EDGE else _MAX_EDGE, least=min(usual, 1))


def _declared_options(images: Any) -> dict[str, Any]:
    """The image processor's flags and numbers, with defaults. Strings are left out: they may be paths."""
    options = {}
    for name, kind in get_type_hints(images.valid_kwargs).items():
        usual = getattr(images, name, None)
        if name in _NOT_OPTIONS or name.startswith("return_"):
            continue
        if isinstance(usual, int | float):
            options[name] = usual if type(usual) in (bool, float) else int(usual)
        elif usual is None and bool in (get_args(kind) if get_origin(kind) else (kind,)):
            options[name] = False
        elif usual and hasattr(usual, "get"):
            options |= {f"{name}.{side}": size for side, size in dict(usual).items() if type(size) is int}
    return options


def _check_that_images_stand_alone(processor: Any, pictures: list[Image.Image], model_type: str) -> None:
    """Check that an image's tokens do not depend on the rest of the prompt, because a plan sees one image."""

    def ids(text: str, images: list[Image.Image]) -> list[int]:
        return list(processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0])

    tokenizer, text = processor.tokenizer, "Look {} and {} now"
    alone = [tokenizer.decode(ids(processor.image_token, [picture])) for picture in pictures]
    together = ids(text.format(*[processor.image_token] * 2), pictures)
    if together != tokenizer.encode(text.format(*alone), add_special_tokens=False):
        raise ValueError(cannot_serve(model_type, "an image's tokens depend on the rest of its prompt"))


class Generic(Family):
    uses_remote_code = True
    preload = "processor"

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        row_token = getattr(config, "image_token_id", None)
        if row_token is None or not isinstance(getattr(processor, "image_token", None), str):
            raise ValueError(
                cannot_serve(config.model_type, "it has no token that stands for an image's rows")
            )
        pictures = [Image.new("RGB", (size.width, size.height)) for size in _SAMPLES]
        _check_that_images_stand_alone(processor, pictures, config.model_type)
        outputs = [processor.image_processor(picture, return_tensors="pt") for picture in pictures]
        first, second = (getattr(out.get("pixel_values"), "shape", ()) for out in outputs)
        values = {
            "row_token": row_token,
            "takes_grids": takes_grids(config.to_dict()),
            "tile": list(first[-2:]) if len(first) >= 4 and first[-2:] == second[-2:] else None,
            "options": _declared_options(processor.image_processor),
        }
        row = processor.tokenizer.convert_ids_to_tokens(row_token)
        return Settings({"image": str(processor.image_token)}, values, row_tokens=(row,))

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"image": (_Images if values["tile"] else _WholeImages)(values, tokenizer, source)}
