"""PaddleOCR-VL, a document reader."""

from foveal.models.families.qwen_vl import Qwen2VL


class PaddleOCR(Qwen2VL):
    """It sizes an image as Qwen2-VL does."""
