"""What the frontend needs of a model family that reads images."""

from typing import Protocol, TypeVar

from foveal.media.item import Plan, Size

Options = TypeVar("Options")


class Family(Protocol[Options]):
    """`Options` is the family's frozen, tagged struct of effective options.

    It crosses to the media workers, where its `cut(image)` gives the units' pixels and its `mean` and
    `std` say how the engine normalises them. Plans, pixels and keys read that one value and nothing else.
    """

    placeholder: int  # the token that the chat template writes for an image
    options: Options  # the model's own

    def plan(self, size: Size, options: Options) -> Plan: ...
