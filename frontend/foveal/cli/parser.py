"""An argument parser whose errors suggest what would work."""

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

_AUTOMATIC = "Foveal does this by itself, so leave it out"
_ONE_DEVICE = "a local model runs on one device; for more, put vLLM behind Foveal with --backend"
# Advice for the most common `vllm serve` flags that Foveal does not have.
_VLLM_FLAGS = {
    "--cpu-offload-gb": _ONE_DEVICE,
    "--data-parallel-size": "use --engines N",
    "--disable-log-requests": "use --disable-access-log",
    "--enable-auto-tool-choice": _AUTOMATIC,
    "--enable-chunked-prefill": _AUTOMATIC,
    "--enable-log-requests": "each request gets a line, which never has its content",
    "--enable-prompt-tokens-details": _AUTOMATIC,
    "--enforce-eager": "Foveal has no compile step, so leave it out",
    "--gpu-memory-utilization": "size the caches with --kv-cache-mb and --encoder-cache-mb",
    "--kv-transfer-config": "give the servers one --store",
    "--mm-processor-cache-gb": "use --encoder-cache-mb",
    "--model": "give the model without a flag, as in `foveal serve MODEL`",
    "--no-enable-log-requests": "use --disable-access-log",
    "--pipeline-parallel-size": _ONE_DEVICE,
    "--reasoning-parser": _AUTOMATIC,
    "--tensor-parallel-size": _ONE_DEVICE,
    "--tool-call-parser": _AUTOMATIC,
    "--trust-request-mm-kwargs": _AUTOMATIC,
    "-tp": _ONE_DEVICE,
}


class Parser(argparse.ArgumentParser):
    """Flags and positional arguments may come in any order."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse the arguments. An unknown flag is reported first, or its value would be blamed instead."""
        flags = [flag for action in self._actions for flag in action.option_strings]
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            is_short_with_value = word[:2] in flags
            if re.fullmatch(r"--?[a-zA-Z][\w.-]*", flag) and not (flag in flags or is_short_with_value):
                advice = _VLLM_FLAGS.get(flag.replace("_", "-")) if self.prog.endswith("serve") else None
                self.error(f"there is no flag {flag}" + (f"; {advice}" if advice else guess(flag, flags)))
        return self.parse_args(words) if "--" in words else self.parse_intermixed_args(words)

    def error(self, message: str) -> NoReturn:
        """Exit with the message. The usage is left out, because its many lines would bury it."""
        self.exit(2, f"{self.prog}: {message}\n`{self.prog} --help` lists what it takes.\n")


def guess(word: str, known: Iterable[str]) -> str:
    """A "did you mean" suffix for an error about `word`, or "" if no known name is similar."""
    names = {name.lstrip("-"): name for name in known}
    bare = word.lstrip("-").lower().replace("_", "-")
    alike = difflib.get_close_matches(bare, names, 1, 0.7) or [n for n in names if n.startswith(bare)]
    return f"; did you mean {names[alike[0]]}?" if alike else ""
