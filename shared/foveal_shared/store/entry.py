"""An entry's bytes: a mark, the format's version, a checksum, and the body. docs/store.md specifies them.

No later version may change the header, so that every release can tell a newer entry from a damaged one.
"""

from foveal_shared.keys import digest

VERSION = 1

Body = bytes | memoryview

_MARK = b"FOVEAL"
_LEAD_BYTES, HEADER_BYTES = 8, 40


class Damaged(ValueError):
    """The message completes a sentence about the entry."""


class OtherVersion(Damaged):
    """It is whole, and a later release can read it."""


def header_of(key: bytes, body: Body) -> bytes:
    """The checksum covers the key, so an entry is good under no other name."""
    lead = _MARK + VERSION.to_bytes(2, "little")
    return lead + digest(lead, key, body)


def body_of(key: bytes, entry: bytes) -> memoryview:
    lead, body = entry[:_LEAD_BYTES], memoryview(entry)[HEADER_BYTES:]
    if not lead.startswith(_MARK) or entry[_LEAD_BYTES:HEADER_BYTES] != digest(lead, key, body):
        raise Damaged("does not match its checksum")
    if (version := int.from_bytes(lead[len(_MARK) :], "little")) != VERSION:
        raise OtherVersion(f"has format version {version}, and this release reads {VERSION}")
    return body
