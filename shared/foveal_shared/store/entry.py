"""An entry's format: a magic string, a version, a checksum and the body. docs/store.md specifies it.

No later version may change the header, so that every release can tell a newer entry from a damaged one.
"""

from foveal_shared.keys import digest

VERSION = 1

Body = bytes | memoryview

_MAGIC = b"FOVEAL"
_PREFIX_BYTES, HEADER_BYTES = 8, 40


class Damaged(ValueError):
    """An entry cannot be read. The message continues "the entry ..."."""


class OtherVersion(Damaged):
    """An entry is intact, but was written in another version of the format."""


def header_of(key: bytes, body: Body) -> bytes:
    """Build an entry's header. The checksum covers the key, so the entry is invalid under any other."""
    prefix = _MAGIC + VERSION.to_bytes(2, "little")
    return prefix + digest(prefix, key, body)


def body_of(key: bytes, entry: bytes) -> memoryview:
    prefix, body = entry[:_PREFIX_BYTES], memoryview(entry)[HEADER_BYTES:]
    if not prefix.startswith(_MAGIC) or entry[_PREFIX_BYTES:HEADER_BYTES] != digest(prefix, key, body):
        raise Damaged("does not match its checksum")
    if (version := int.from_bytes(prefix[len(_MAGIC) :], "little")) != VERSION:
        raise OtherVersion(f"has format version {version}, and this release reads {VERSION}")
    return body
