"""Check that a draft model can guess another model's tokens."""

from pathlib import Path

from foveal.errors import StartError
from foveal.inputs.tokenizer import Tokenizer
from foveal.models.checkpoint import load_checkpoint

_SAMPLE = "The ferry leaves at 7:45, weather permitting.\n\ndef größe(x): return x ** 2  # 港口"


def check_draft_model(folder: Path, tokenizer: Tokenizer) -> None:
    """Models of one family differ in their added tokens, so only plain text is compared."""
    try:
        draft_tokenizer = load_checkpoint(folder).tokenizer
    except StartError as error:
        raise StartError(f"--speculative-config: {error}") from error
    if draft_tokenizer.encode(_SAMPLE) != tokenizer.encode(_SAMPLE):
        raise StartError(
            f"--speculative-config: the draft model {folder} has another tokenizer than the model; "
            "take a smaller one of the same family"
        )
