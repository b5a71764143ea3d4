"""Foveal serves models that read images. Its public surface is the `foveal` command and its routes.

Every submodule is internal.
"""

__all__: list[str] = []
