"""The sizes of Triton's tiles."""

LEAST_SIDE = 16  # of a matrix product


def side(size: int) -> int:
    """The shortest side of a tile that holds so many."""
    return max(1 << (size - 1).bit_length(), LEAST_SIDE)


def tiles_for(size: int, tile: int) -> int:
    return -(-size // tile)
