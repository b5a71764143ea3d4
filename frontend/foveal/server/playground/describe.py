"""`POST /playground/describe`: say what a file is, and show it as the model will see it.

A browser knows a file only by its name, and cannot draw a HEIC, a TIFF or most video codecs.
"""

import base64
import math
from typing import Any

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request
from foveal.inputs.conversation import Conversation, Message
from foveal.inputs.prompt import Prompt, tenant_of
from foveal.media.content import Animation, Clip, Document, Header, MediaFile, Page, Size, Sound, hashed
from foveal.media.documents import DocumentOptions
from foveal.media.item import Kind, MediaPart, blamed_on, check_uuid, modality_of
from foveal.media.resolver import Level
from foveal.media.transforms.thumbnail import Thumbnail
from foveal.media.workers import kinds
from foveal.media.workers.jobs import Decode
from foveal.pipeline.planning import Identified
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Fields
from foveal.server.reading.media_parts import ProcessorOptions
from foveal.server.writing import Reply

_FILE = "file"
_PICTURE, _FRAME = Thumbnail(512), Thumbnail(160)
_MOST_FRAMES, _MOST_PAGES = 64, 6
_SNIFFED_BYTES = 1024
_WANTED = "send an image, a video, a sound, a PDF or plain text in UTF-8"
# The readers to try for a file, by what its first bytes suggest. If all fail, the first's error is shown.
_READERS: dict[str | None, tuple[Kind, ...]] = {
    "a damaged image": ("image",),
    "a PDF": ("document",),
    "a sound file": ("audio", "document"),
    "a video": ("video", "audio", "document"),
}
_EVERY_READER: tuple[Kind, ...] = ("image", "document", "video", "audio")


class DescribeRequest(Fields, frozen=True, kw_only=True):
    file: Any = None
    uuid: str | None = None
    kind: Kind | None = None  # of the file that the uuid names, if that is not sent again
    mm_processor_kwargs: ProcessorOptions = None


class Description(Reply, kw_only=True):
    kind: Kind
    thumbnails: list[str]  # data URLs: an image, a document's first chosen pages, or a clip's frames
    width: int | None = None
    height: int | None = None
    seconds: float | None = None
    pages: int | None = None
    chosen_pages: int | None = None
    frames: int | None = None  # in the clip
    sampled_frames: int | None = None  # that the model gets


async def describe(exchange: Exchange) -> None:
    reader, pipeline = exchange.reader, exchange.pipeline
    body = reader.read(DescribeRequest, exchange.body)
    uuid = check_uuid(body.uuid, "uuid")
    levels = pipeline.options.read(body.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown)
    if isinstance(body.file, bytearray):
        file = await exchange.run(lambda: hashed(bytes(body.file)))
        found = await _recognise(exchange, file)
    elif body.file is None and uuid and body.kind:
        found = await _read(exchange, body.kind, None, uuid)
    else:
        raise bad_request(_FILE, "must be uploaded in a form, unless there are a uuid and its kind")
    description = await _description(exchange, found, levels)
    if uuid and body.file is not None:  # only now, so that a refused file leaves the uuid as it was
        await _read(exchange, description.kind, found.content, uuid)
    await exchange.reply(replace(description, warnings=reader.warnings))


async def _read(exchange: Exchange, kind: Kind, source: object, uuid: str | None = None) -> Identified:
    """Read the header of a file as this kind. With a uuid, it binds the file, or finds the one bound."""
    part = MediaPart(modality_of(kind), source, _FILE, None, uuid, is_document=kind == "document")
    if part.modality in _modalities(exchange):
        part = exchange.pipeline.options.settle(part, [])
    tenant = tenant_of(exchange.reservation.owner, None)
    (found,) = await exchange.pipeline.planner.identify([part], tenant, exchange.reservation)
    return found


def _modalities(exchange: Exchange) -> tuple[str, ...]:
    family = exchange.pipeline.checkpoint.family
    return tuple(family.planners) if family else ()


async def _recognise(exchange: Exchange, file: MediaFile) -> Identified:
    """Find the kind that reads the file."""
    guess = kinds.describe(bytes(file.view()[:_SNIFFED_BYTES]))
    errors: list[RequestError] = []
    for kind in _READERS.get(guess, _EVERY_READER):
        # A clip whose pictures cannot be read must not pass for its sound track.
        if kind == "audio" and errors and guess == "a video" and "has no video stream" not in str(errors[0]):
            continue
        try:
            found = await _read(exchange, kind, file)
        except RequestError as error:
            if error.status != 400:
                raise
            errors.append(error)
            continue
        if isinstance(found.header, Document):
            return await _read(exchange, "document", file)
        if isinstance(found.header, Animation) and "video" in _modalities(exchange):
            moving = await _read(exchange, "video", file)
            return moving if isinstance(moving.header, Clip) and moving.header.frames > 1 else found
        return found
    if guess in _READERS:
        raise errors[0]
    for known in (error for error in errors if "the limit of" in str(error)):  # that reader knew the format
        raise known
    raise bad_request(_FILE, f"is {guess or 'in an unknown format or encoding'}; {_WANTED}")


async def _description(exchange: Exchange, found: Identified, levels: list[Level]) -> Description:
    """Plan the file as a chat would, which refuses what the model cannot read, and draw its thumbnails."""
    options, header = exchange.pipeline.options, found.header
    if not isinstance(file := found.content, MediaFile):
        raise bad_request("uuid", "names a list of frames, but must name a file")
    part = replace(found.part, source=file, uuid=None)
    if isinstance(header, Document) and header.pages:
        # The caller has yet to choose pages, so only the first is checked. That is skipped if the document
        # has text, since a text model can read it even if its first page has none.
        if not header.has_text:
            await _frames_of(exchange, options.settle(part, options.read({"pages": 1}, _FILE, [])))
        wanted = options.settle(part, levels).document_options
        assert isinstance(wanted, DocumentOptions)
        count, chosen = len(header.pages), wanted.chosen(len(header.pages), _FILE)
        thumbnails = [(await _draw(exchange, file, page=page))[0] for page in _first_pages(header, chosen)]
        return Description(kind="document", thumbnails=thumbnails, pages=count, chosen_pages=len(chosen))
    frames = await _frames_of(exchange, options.settle(part, levels))
    if isinstance(header, Clip):
        shown = frames[:: math.ceil(len(frames) / _MOST_FRAMES)]
        return Description(
            kind="video",
            thumbnails=await _draw(exchange, file, frames=shown),
            seconds=header.frames / header.rate if header.rate else None,
            frames=header.frames,
            sampled_frames=len(frames),
        )
    if size := _size_of(header):
        thumbnails = await _draw(exchange, file)
        return Description(kind="image", thumbnails=thumbnails, width=size.width, height=size.height)
    seconds = header.seconds if isinstance(header, Sound) else None
    return Description(kind=part.kind, thumbnails=[], seconds=seconds)


async def _frames_of(exchange: Exchange, part: MediaPart) -> tuple[int, ...]:
    """Prepare a chat of this part alone. Returns the numbers of the frames that the model gets."""
    prepared = await exchange.prepare(Prompt(Conversation((Message("user", (part,)),)), _FILE))
    return tuple(dict.fromkeys(prepared.items[0].plan.frames)) if prepared.items else ()


def _size_of(header: Header) -> Size | None:
    return header.size if isinstance(header, Animation) else header if isinstance(header, Size) else None


def _first_pages(document: Document, chosen: list[int]) -> list[Page]:
    """The first chosen pages that are not damaged. A PDF's are drawn straight at the thumbnail's size."""
    pages: list[Page] = []
    for index in chosen:
        if (sides := document.pages[index]) and len(pages) < _MOST_PAGES:
            size = Size(*(math.ceil(side * _PICTURE.side / max(sides)) for side in sides))
            pages.append(Page(index, size if document.format == "pdf" else None))
    if not pages:
        raise bad_request(_FILE, "has only damaged pages")
    return pages


async def _draw(
    exchange: Exchange, file: MediaFile, frames: tuple[int, ...] | None = None, page: Page | None = None
) -> list[str]:
    job = Decode(_FRAME if frames else _PICTURE, (0,), b"", frames, file.raster, page)
    with blamed_on(_FILE):
        pictures = await exchange.pipeline.media.workers.run(job, file)
    return [f"data:image/jpeg;base64,{base64.b64encode(tile.data).decode()}" for (tile,) in pictures]
