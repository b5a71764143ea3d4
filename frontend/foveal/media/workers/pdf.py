"""Read a PDF's page sizes, pixels and text layer, through PDFium. This runs in the media workers.

This build of PDFium runs no scripts, and opens no link or other file.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw
from numpy.typing import NDArray

from foveal.media.content import Document, FileData, Size, open_bytes
from foveal.media.item import MediaError, check_pages, in_page

_ENCRYPTED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
_TAIL_BYTES = 2048
_WHITE = (255, 255, 255, 255)
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNPRINTED = re.compile("[\x00-\x08\x0b-\x1f\xad\ufffe]")  # PDFium writes U+FFFE for a hyphenation
_DYNAMIC_FORM = "is a dynamic XFA form, which only Adobe's viewers show; print it to a new PDF"


def probe(data: FileData) -> Document:
    """Read each page's size in points, with its rotation and crop box applied. No content is parsed."""
    with _opened(data) as pdf, open_bytes(data) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        # PDFium rebuilds a wrong index, as viewers do. It would also draw blanks for what is cut off.
        if not raw.FPDF_DocumentHasValidCrossReferenceTable(pdf) and b"%%EOF" not in file.read():
            raise MediaError("is a damaged PDF: its end is missing")
        check_pages(len(pdf))
        warning = _DYNAMIC_FORM if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL else None
        return Document("pdf", tuple(_points(pdf, index) for index in range(len(pdf))), warning)


def render(data: FileData, index: int, size: Size) -> NDArray[np.uint8]:
    """Draw a page with its annotations and form fields, as RGB of `[height, width, 3]`."""
    with _opened(data) as pdf, closing(pdf[index]) as page:
        bitmap = pdfium.PdfBitmap.new_native(size.width, size.height, raw.FPDFBitmap_BGR)
        bitmap.fill_rect(_WHITE, 0, 0, size.width, size.height)
        place = (bitmap, page, 0, 0, size.width, size.height, 0, raw.FPDF_ANNOT)
        raw.FPDF_RenderPageBitmap(*place)
        if pdf.formenv:
            raw.FPDF_FFLDraw(pdf.formenv, *place)
        return np.array(bitmap.to_pil())


def read_texts(data: FileData, indices: Sequence[int]) -> Iterator[str]:
    with _opened(data) as pdf:
        for index in indices:
            with in_page(index), _explained():
                if pdf.formenv:  # only then are the fields' values part of the page's text
                    with closing(pdf[index]) as page:
                        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
                with closing(pdf[index]) as page:
                    text = _UNPRINTED.sub("", page.get_textpage().get_text_bounded(errors="replace"))
            yield _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text).strip()


def _points(pdf: pdfium.PdfDocument, index: int) -> tuple[float, float] | None:
    try:
        width, height = pdf.get_page_size(index)
    except pdfium.PdfiumError:
        return None
    return (height, width) if 0 < width * height < np.inf else None


@contextmanager
def _opened(data: FileData) -> Iterator[pdfium.PdfDocument]:
    with ExitStack() as stack, _explained():
        pdf = stack.enter_context(closing(pdfium.PdfDocument(stack.enter_context(open_bytes(data)))))
        pdf.init_forms()
        if pdf.formenv:  # do not draw the highlight that viewers put on form fields
            raw.FPDF_RemoveFormFieldHighlight(pdf.formenv)
        yield pdf


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except pdfium.PdfiumError as error:
        if error.err_code in _ENCRYPTED:
            raise MediaError("is an encrypted PDF; remove its password, and send it again") from error
        raise MediaError("is a damaged PDF") from error
