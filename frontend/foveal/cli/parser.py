"""An argument parser whose errors suggest what would work."""

import argparse
import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

CONFIG_FLAG = "--config"

_AUTOMATIC = "Foveal does this by itself, so leave it out"
_ONE_DEVICE = "a local model runs on one device; for more, put vLLM behind Foveal with --backend"
# Advice for the most common `vllm serve` flags that Foveal does not have.
_VLLM_FLAGS = {
    "--cpu-offload-gb": _ONE_DEVICE,
    "--disable-log-requests": "use --disable-access-log",
    "--enable-auto-tool-choice": _AUTOMATIC,
    "--enable-chunked-prefill": _AUTOMATIC,
    "--enable-log-requests": "each request gets a line, which never has its content",
    "--enable-prompt-tokens-details": _AUTOMATIC,
    "--enforce-eager": "Foveal has no compile step, so leave it out",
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
        self._place = ""  # in the file of `--config`, while one of its settings is checked

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse the arguments. An unknown flag is reported first, or its value would be blamed instead."""
        flags, given = self._option_string_actions, set()
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            is_short_with_value = word[:2] in flags
            if re.fullmatch(r"--?[a-zA-Z][\w.-]*", flag) and not is_short_with_value:
                given.add(self._action_of(flag))
        arguments = self._parse(words)
        if CONFIG_FLAG in flags and arguments.config is not None:
            others = self._read_config(arguments.config, given)
            end = words.index("--") if "--" in words else len(words)
            arguments = self._parse([*words[:end], *others, *words[end:]])
        return arguments

    def error(self, message: str) -> NoReturn:
        """Exit with the message. The usage is left out, because its many lines would bury it."""
        self.exit(2, f"{self.prog}: {self._place}{message}\n`{self.prog} --help` lists what it takes.\n")

    def _parse(self, words: Sequence[str]) -> argparse.Namespace:
        return self.parse_args(words) if "--" in words else self.parse_intermixed_args(words)

    def _action_of(self, flag: str) -> argparse.Action:
        flags = self._option_string_actions
        if flag not in flags:
            advice = _VLLM_FLAGS.get(flag.replace("_", "-")) if self.prog.endswith("serve") else None
            self.error(f"there is no flag {flag}" + (f"; {advice}" if advice else guess(flag, flags)))
        return flags[flag]

    def _read_config(self, path: str, given: Collection[argparse.Action]) -> list[str]:
        """Check the file's settings, and return as flags those that the command line has not `given`."""
        from foveal.cli.config_file import read_settings, words_of  # few commands need YAML

        try:
            settings = read_settings(path)
        except ValueError as error:
            self.error(f"{CONFIG_FLAG} {error}")
        words = []
        for setting in settings:
            self._place = f"{CONFIG_FLAG} {setting.place}: "
            if setting.name == "model":
                if len(setting.values) != 1:
                    self.error("model takes one value, not a list")
                self.set_defaults(model=setting.values[0])
                continue
            if setting.name in ("config", "help"):
                self.error(f"{setting.name} belongs on the command line")
            action = self._action_of(f"--{setting.name}")
            try:
                self.parse_args(flags := words_of(setting, action))
            except ValueError as error:
                self.error(f"{setting.name} {error}")
            words += [] if action in given else flags
        self._place = ""
        return words


def guess(word: str, known: Iterable[str]) -> str:
    """A "did you mean" suffix for an error about `word`, or "" if no known name is similar."""
    names = {name.lstrip("-"): name for name in known}
    bare = word.lstrip("-").lower().replace("_", "-")
    alike = difflib.get_close_matches(bare, names, 1, 0.7) or [n for n in names if n.startswith(bare)]
    return f"; did you mean {names[alike[0]]}?" if alike else ""
