"""PDFs and TIFFs, and the parts that carry them."""

import base64
import io
import zlib

import pypdfium2
from PIL import Image

from tests.support.pictures import encoded
from tests.support.protocols import MESSAGES, RESPONSES

_FONT = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"


def written(text, size=12, left=10, top=100):
    """The content of a page that has these lines."""
    lines = " T* ".join(f"({line}) Tj" for line in text.splitlines())
    return f"BT /F {size} Tf {size * 1.3} TL {left} {top} Td {lines} ET"


def pdf(*contents, box=(96, 128), page="", catalog="", trailer="", objects=(), packed=False):
    """A PDF with a page for each content. `objects` are numbered from 3 on, and `page` goes into each."""
    bodies, first = [text.encode() for text in objects], len(objects) + 3
    for number, content in enumerate(contents):
        data = zlib.compress(content.encode()) if packed else content.encode()
        entries = (
            f"/MediaBox [0 0 {box[0]} {box[1]}] /Resources {_FONT} /Contents {first + 2 * number + 1} 0 R"
        )
        bodies.append(f"<< /Type /Page /Parent 2 0 R {entries} {page} >>".encode())
        bodies.append(
            b"<< /Length %d %b>>\nstream\n%b\nendstream"
            % (len(data), b"/Filter /FlateDecode " * packed, data)
        )
    kids = " ".join(f"{first + 2 * number} 0 R" for number in range(len(contents)))
    root = f"<< /Type /Catalog /Pages 2 0 R {catalog} >>".encode()
    tree = f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>".encode()
    file, index = bytearray(b"%PDF-1.7\n"), [b"0000000000 65535 f \n"]
    for number, body in enumerate([root, tree, *bodies], 1):
        index.append(b"%010d 00000 n \n" % len(file))
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    end = f"trailer\n<< /Size {len(index)} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + b"xref\n0 %d\n" % len(index) + b"".join(index) + end.encode()


def book(*texts, **options):
    return pdf(*map(written, texts), **options)


def filled_form(value):
    """A page with one text field. As many programs leave it, the field has a value and no appearance."""
    field = f"<< /Type /Annot /Subtype /Widget /FT /Tx /T (name) /V ({value}) "
    field += "/Rect [5 50 90 70] /F 4 /DA (/F 12 Tf 0 g) >>"
    form = f"/AcroForm << /Fields [3 0 R] /NeedAppearances true /DR {_FONT} >>"
    return pdf(written("Name:"), page="/Annots [3 0 R]", catalog=form, objects=[field])


def locked():
    """A PDF whose user's password is not the empty one."""
    keys = f"/O <{'11' * 32}> /U <{'22' * 32}>"
    trailer = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 {keys} >> /ID [<00> <00>]"
    return book("secret", trailer=trailer)


def drawn(data, index=0, dpi=72):
    """A page as pypdfium2 renders it."""
    with pypdfium2.PdfDocument(data) as document:
        return document[index].render(scale=dpi / 72).to_pil().copy()


def tiff(first, *others, **options):
    return encoded(first.copy(), "TIFF", save_all=True, append_images=others, **options)


def scan(*pictures):
    """A PDF of pictures, with no text layer."""
    file = io.BytesIO()
    Image.Image.save(pictures[0], file, "PDF", save_all=True, append_images=pictures[1:])
    return file.getvalue()


def file_part(data, route=None, **fields):
    """A document in the shape of a route's protocol, from its bytes or `None`."""
    text = None if data is None else base64.b64encode(data).decode()
    if route == MESSAGES:
        source = text and {"type": "base64", "media_type": "application/pdf", "data": text}
        return {"type": "document", "source": source} | fields
    file = {"filename": "a.pdf", "file_data": text and f"data:application/pdf;base64,{text}"}
    return ({"type": "input_file"} | file if route == RESPONSES else {"type": "file", "file": file}) | fields
