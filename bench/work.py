"""The least work that the workloads need on a checkpoint, counted from its shapes."""

import io
from pathlib import Path

from foveal.media.resolver import OptionResolver
from foveal.media.workers.image import probe
from foveal.models.checkpoint import load_checkpoint
from foveal.tools.bench.limits import Work
from foveal.tools.bench.pictures import new_photo
from foveal_engine.kernels.device import choose_placement
from foveal_engine.models.loader import load_model

_TEXT_TOKENS = 14  # of the question and a usual template


class Shapes:
    def __init__(self, folder: Path) -> None:
        self._model = load_model(folder, choose_placement("cpu", "auto"), "auto")
        self._family = load_checkpoint(folder).family

    def work(self, width: int = 1024, height: int = 768) -> Work:
        """For a photo of this size, at the checkpoint's own budget."""
        model, family, unit_rows, tokens = self._model, self._family, [], _TEXT_TOKENS
        if family and "image" in family.planners:
            new_photo(width, height).save(file := io.BytesIO(), "JPEG")
            options = OptionResolver(family.planners, None, None).resolve("image", [], "image")
            plan = family.planners["image"].plan(probe(file.getvalue()), options)
            unit_rows, tokens = list(plan.unit_rows), tokens + len(plan.tokens)
        return Work(
            encoder_flops=sum(map(model.encoder.flops, unit_rows)) if model.encoder else 0,
            prefill_flops=self.prefill_flops(tokens),
            units=len(unit_rows),
            step_bytes=2 * model.weights_per_token,
        )

    def prefill_flops(self, tokens: int) -> float:
        model = self._model
        attention: int = sum(
            4 * model.text.num_attention_heads * spec.head_size * min(seen, spec.window or seen)
            for spec in model.kv_shape.attention
            for seen in range(1, tokens + 1)
        )
        return tokens * model.flops_per_token + attention
