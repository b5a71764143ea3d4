"""A document's pages look as in a viewer, and a file that cannot be read says why."""

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from foveal.errors import RequestError
from foveal.media.content import Document, Size
from foveal.media.documents import Documents
from foveal.media.item import MediaError
from foveal.media.options import Stated
from foveal.media.workers import document, image
from foveal.media.workers import pdf as reader
from foveal.media.workers.jobs import ReadText
from tests.support.documents import book, filled_form, locked, pdf, scan, tiff, written
from tests.support.pictures import encoded, noise, shape

RED, WHITE = [255, 0, 0], [255, 255, 255]
CORNER = "1 0 0 rg 0 96 24 32 re f"  # the top left sixteenth of the page


def shown(data):
    height, width = document.probe(data).pages[0]
    return reader.render(data, 0, Size(round(height), round(width)))


def text_of(data, pages=(0,)):
    return list(document.read_texts(ReadText(pages, 10**6), data))


@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_page_is_turned_clockwise(turns):
    expected = np.full((128, 96, 3), 255, np.uint8)
    expected[:32, :24] = RED
    assert np.array_equal(shown(pdf(CORNER, page=f"/Rotate {90 * turns}")), np.rot90(expected, -turns))


def test_only_what_is_in_the_crop_box_is_seen_or_read():
    content = f"{CORNER} 0 g {written('seen', top=70)} {written('hidden', top=10)}"
    data = pdf(content, page="/CropBox [0 64 48 128]")
    picture = shown(data)
    assert (picture.shape, picture[0, 0].tolist(), picture[0, 30].tolist()) == ((64, 48, 3), RED, WHITE)
    assert text_of(data) == ["seen"]


def test_a_filled_form_shows_its_values_without_a_tint_and_has_them_in_its_text():
    filled, empty = (shown(filled_form(value))[58:78, 5:90] for value in ("Ada Byron", ""))
    assert (empty == 255).all()
    assert (filled < 100).all(2).sum() > 50
    assert text_of(filled_form("Ada Byron"))[0].split() == ["Name:", "Ada", "Byron"]


def test_an_annotation_is_drawn():
    note = "<< /Type /Annot /Subtype /Square /Rect [0 0 96 64] /IC [1 0 0] /C [1 0 0] >>"
    assert shown(pdf("", page="/Annots [3 0 R]", objects=[note]))[100, 48].tolist() == RED


def test_a_scan_is_its_picture_and_has_no_text():
    picture = shape("red", size=(96, 128))
    assert np.abs(shown(scan(picture)) - np.asarray(picture, int)).mean() < 3
    assert text_of(scan(picture)) == [""]


def test_a_word_that_was_broken_at_a_line_s_end_is_whole_in_the_text():
    assert text_of(book("the har-\nbour opens\nat seven")) == ["the harbour opens\nat seven"]


def test_what_viewers_put_up_with_is_read():
    whole = book("one", "two")
    wrong_index = whole.replace(b"startxref\n", b"startxref\n1")
    for data in (wrong_index, b"\xef\xbb\xbf\r\n" + whole, b"\0junk\n" + whole, whole + b"\0" * 500):
        assert text_of(data, (0, 1)) == ["one", "two"]
        assert document.probe(data) == Document("pdf", ((128, 96), (128, 96)))


def test_a_dynamic_form_is_named_in_a_warning():
    data = book("Please wait...", catalog="/NeedsRendering true /AcroForm << /Fields [] /XFA [] >>")
    assert "dynamic XFA form" in document.probe(data).warning


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (locked(), "is an encrypted PDF"),
        (b"%PDF-1.4", "is a damaged PDF"),
        (book("one", "two")[:-300], "is a damaged PDF"),
        (
            book("one", "two", objects=["<< /Type /XRef /Root 1 0 R >>\ntrailer << /Root 1 0 R >>"])[:-330],
            "its end is missing",
        ),
        (book(*[""] * 20_001), "above the limit of 20000 pages"),
        (b"", "is empty"),
        (b"PK\x03\x04\0\0[Content_Types].xml", "is an Office document; send a PDF"),
        ("caf\xe9 au lait".encode("cp1252"), "unknown format or encoding"),
        (b"\0\0\0\x18ftypisom", "is a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(data, problem):
    with pytest.raises(MediaError, match=problem):
        document.probe(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["BMW caf\xe9\n\U0001f642\n", "P1 is about %PDF-1.4\n", "GIF89a\n"])
def test_a_text_reads_alike_however_it_was_saved(text, ending, encoding):
    data = text.replace("\n", ending).encode(encoding)
    assert document.probe(data).format == "text"
    assert text_of(data, None) == [text]


def test_every_page_of_a_tiff_is_read_with_its_own_size_and_mode():
    pages = [noise(0, 40, 30), noise(1, 20, 50).convert("1"), noise(2, 9, 9).convert("L")]
    for data in (tiff(*pages), tiff(*pages, compression="tiff_lzw"), tiff(*pages, big_tiff=True)):
        assert image.probe(data) == Document("image", ((30, 40), (50, 20), (9, 9)))
        assert all(np.array_equal(image.decode(data, n), page.convert("RGB")) for n, page in enumerate(pages))


def test_a_tiff_s_thumbnail_is_no_page():
    thumbnail, last = noise(1, 4, 3), noise(2)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert image.probe(tiff(noise(0), thumbnail)) == Size(30, 40)
    assert np.array_equal(image.decode(tiff(noise(0), thumbnail, last), 1), last)


@pytest.mark.parametrize(("orientation", "size"), [(1, Size(100, 204)), (6, Size(204, 100))])
def test_a_fax_s_tall_pixels_are_made_square(orientation, size):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[274] = orientation
    data = encoded(Image.new("1", (204, 49)), "TIFF", compression="group3", dpi=(204, 100), tiffinfo=tags)
    assert image.probe(data) == size == Size(*image.decode(data).shape[:2])


def test_a_tiff_that_was_cut_off_does_not_lose_its_pages_unnoticed():
    data = tiff(noise(0), noise(1), compression="tiff_lzw")
    assert image.probe(data[: len(data) * 3 // 4]).pages == ((30, 40), None)


def test_a_tiff_s_page_is_found_without_reading_the_later_ones(monkeypatch):
    data, read = tiff(*map(noise, range(9))), set()
    load = TiffImagePlugin.ImageFileDirectory_v2.load

    def noting(tags, file):
        read.add(file.tell())
        load(tags, file)

    monkeypatch.setattr(TiffImagePlugin.ImageFileDirectory_v2, "load", noting)
    assert np.array_equal(image.decode(data, 1), noise(1))
    assert len(read) == 2


def test_a_tiff_of_only_a_thumbnail_is_that_picture_and_one_without_any_is_damaged():
    assert np.array_equal(image.decode(encoded(noise(0), "TIFF", tiffinfo={254: 1})), noise(0))
    with pytest.raises(MediaError, match="is a damaged image: it lists no picture"):
        image.probe(b"II*" + bytes(32))


def chosen(pages, count=9):
    return [n + 1 for n in Documents().resolve({"pages": Stated(pages, "pages")}).chosen(count, "it")]


def test_pages_are_taken_once_each_and_in_the_document_s_order():
    assert chosen("1-3,7") == chosen(" 7, 2 \u2013 3,1-2,3") == [1, 2, 3, 7]
    assert chosen("8-") == chosen("8-100") == [8, 9]
    assert chosen(4) == [4]
    with pytest.raises(RequestError, match="pages names page 10, but it has only 9"):
        chosen("1,10")


@pytest.mark.parametrize(
    "pages", ["", "0", "3-1", "1,,2", "-2", "a", "1.5", "9" * 5000, "1," * 9999 + "1", -1]
)
def test_other_pages_are_refused(pages):
    with pytest.raises(RequestError, match="must be page numbers"):
        chosen(pages)
