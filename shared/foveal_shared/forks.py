"""How a pid, an exit status or a length crosses the plain socket to a forked process."""

NUMBER_BYTES = 8


def pack_number(number: int) -> bytes:
    return number.to_bytes(NUMBER_BYTES, signed=True)


def unpack_number(data: bytes) -> int:
    return int.from_bytes(data, signed=True)
