"""Open a prompt's documents. Each page becomes an image, and text becomes part of the prompt."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request
from foveal.inputs.conversation import Conversation, Part
from foveal.inputs.prompt import Prompt, Raw
from foveal.media.content import Animation, Document, MediaFile, Page, Size
from foveal.media.documents import DocumentOptions
from foveal.media.item import MAX_PAGES, MediaError, MediaPart, blamed_on, check_pixels, in_page
from foveal.media.processor import MediaProcessor
from foveal.media.units import Item
from foveal.models.checkpoint import Checkpoint
from foveal.pipeline.planning import Identified
from foveal.pipeline.rendering import TooLong

_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")  # as models write them


class DocumentOpener:
    """Opens the documents of one prompt."""

    def __init__(
        self, processor: MediaProcessor, checkpoint: Checkpoint, most_images: int, most_characters: int
    ) -> None:
        """With `most_images` at 0, or a model that reads none, a page gives only its text."""
        self.media: list[Identified] = []
        self.warnings: list[str] = []
        self.pages_param: str | None = None  # the option that would shorten the prompt, if any would
        self.characters = 0  # of the text that was added
        self._processor, self._checkpoint, self._most_characters = processor, checkpoint, most_characters
        self._sees = bool(most_images and checkpoint.family and "image" in checkpoint.family.planners)
        self._most_pages, self._pages = most_images if self._sees else MAX_PAGES, 0

    async def open(self, prompt: Prompt, media: Sequence[Identified]) -> Prompt:
        """Return the prompt with its documents opened. Raises `TooLong` for more text than could fit."""
        opened = [await self._parts_of(found, prompt.tenant) for found in media]
        if not any(isinstance(found.header, Document) for found in media):
            return prompt
        if isinstance(prompt.content, Conversation):
            return replace(prompt, content=_in_conversation(prompt.content, iter(opened)))
        return replace(prompt, content=self._in_raw(prompt.content, opened, prompt.param))

    async def _parts_of(self, found: Identified, tenant: bytes) -> list[Part]:
        part, content, header = found
        if isinstance(header, Animation | Document) and header.warning:
            self.warnings.append(f"{part.param} {header.warning}")
        with blamed_on(part.param):
            if part.is_document and not (self._sees or (isinstance(header, Document) and header.has_text)):
                raise MediaError("has no text, and this model reads no images")
            if not isinstance(header, Document):
                self.media.append(found.as_still())
                return [part]
            assert isinstance(content, MediaFile)
            if header.format == "text":
                return [*await self._texts(content, None, tenant)]
            return await self._pages_of(part, content, header, tenant)

    async def _pages_of(
        self, part: MediaPart, file: MediaFile, document: Document, tenant: bytes
    ) -> list[Part]:
        options = part.document_options
        assert isinstance(options, DocumentOptions)
        indices = options.chosen(len(document.pages), part.param)
        self._pages += len(indices)
        self.pages_param = options.param if self._pages > 1 else None
        if self._pages > self._most_pages:
            limit = f"{self._most_pages} images (--limit-mm-per-prompt)" if self._sees else self._most_pages
            problem = f"brings the prompt to {self._pages} pages, above the limit of {limit}"
            raise RequestError(f"{part.param} {problem}; choose fewer with {options.param}", options.param)
        if not self._sees and options.include_text is False:
            raise MediaError("cannot be read with include_text false, since this model reads no images")
        texts = [""] * len(indices)
        if options.include_text or not self._sees:
            texts = await self._texts(file, indices, tenant) if document.has_text else texts
            if not (self._sees or any(texts)):
                raise MediaError("has no text layer, and this model reads no images")
            if textless := [index + 1 for index, text in zip(indices, texts, strict=True) if not text]:
                others = f" and {len(textless) - 1} more" if len(textless) > 1 else ""
                self.warnings.append(f"{part.param} has no text layer on page {textless[0]}{others}")
        parts: list[Part] = []
        for index, text in zip(indices, texts, strict=True):
            if self._sees:
                self.media.append(page := _page(part, file, document, index, options))
                parts.append(page.part)
            if text:
                parts.append(f"{text}\n\n")
        return parts

    async def _texts(self, file: MediaFile, pages: Sequence[int] | None, tenant: bytes) -> list[str]:
        texts = await self._processor.texts(file, pages, tenant, self._most_characters - self.characters)
        self.characters += sum(map(len, texts))
        if self.characters > self._most_characters:
            raise TooLong
        return texts

    def _in_raw(self, raw: Raw, opened: Sequence[list[Part]], param: str) -> Raw:
        """A document takes one placeholder, or one for each page. Text without a page leads the prompt."""
        media = tuple(part for parts in opened for part in parts if not isinstance(part, str))
        if not isinstance(text := raw.content, str):
            if len(media) < sum(map(len, opened)):
                raise bad_request(param, "must be text, and not token ids, to take a document's text")
            return Raw(text, media)
        family, template = self._checkpoint.family, self._checkpoint.template
        escape = self._checkpoint.tokenizer.escape
        groups = [
            parts for parts in opened if isinstance(parts[0], MediaPart) and parts[0].modality == "image"
        ]
        if family and groups:
            placeholder = family.placeholders["image"]
            if text.count(placeholder) != len(groups):
                groups = [page for parts in groups for page in _each_with_its_text(parts)]
            left = iter(groups)
            opening, closing = template.markers_around(placeholder) if template else ("", "")

            def fill(found: re.Match[str]) -> str:
                return "".join(escape(p) if isinstance(p, str) else found[0] for p in next(left, media[:1]))

            marked = f"(?:{re.escape(opening)})?{re.escape(placeholder)}(?:{re.escape(closing)})?"
            text = re.sub(marked, fill, text)
        leading = (escape(str(part)) for parts in opened if isinstance(parts[0], str) for part in parts)
        return Raw("".join(leading) + text, media)


async def text_layers(items: Sequence[Item], processor: MediaProcessor, most_characters: int) -> str:
    """The text of the items that are pages of a PDF, as an answer that copies them would have it."""
    texts: list[str] = []
    pages = [item for item in items if item.part.page and item.part.page.size]
    for _, run in groupby(pages, lambda item: item.pictures[0].file.key):
        first, *rest = run
        indices = list(dict.fromkeys(item.part.page_index or 0 for item in (first, *rest)))
        with suppress(MediaError):  # a draft changes no answer
            left = most_characters - sum(map(len, texts))
            texts += await processor.texts(first.pictures[0].file, indices, first.tenant, left)
    return " ".join(" ".join(texts).translate(_PLAIN_QUOTES).split())


def _page(
    part: MediaPart, file: MediaFile, document: Document, index: int, options: DocumentOptions
) -> Identified:
    with in_page(index):
        if (sides := document.pages[index]) is None:
            raise MediaError("is damaged")
        is_drawn, has_dpi = document.format == "pdf", options.dpi is not None
        size = options.size_of(*sides) if is_drawn else Size(*map(int, sides))
        check_pixels(size.width, size.height)
    page = Page(index, size, has_dpi) if is_drawn else Page(index)
    has_budget = part.has_budget or page.has_dpi
    return Identified(replace(part, page=page, has_budget=has_budget), file, size)


def _in_conversation(chat: Conversation, opened: Iterator[list[Part]]) -> Conversation:
    def parts_of(parts: Sequence[Part]) -> tuple[Part, ...]:
        return tuple(new for part in parts for new in ([part] if isinstance(part, str) else next(opened)))

    return replace(chat, messages=tuple(replace(m, parts=parts_of(m.parts)) for m in chat.messages))


def _each_with_its_text(parts: Sequence[Part]) -> list[list[Part]]:
    pages: list[list[Part]] = []
    for part in parts:
        pages.append([*pages.pop(), part] if isinstance(part, str) else [part])
    return pages
