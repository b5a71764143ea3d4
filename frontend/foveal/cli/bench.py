"""`foveal bench`."""

import argparse
import math
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from foveal.cli.values import json_object, within
from foveal.errors import BenchError
from foveal.tools.bench.terminal import printable, warn, without_login

if TYPE_CHECKING:
    from foveal.tools.bench.client import Endpoint
    from foveal.tools.bench.load import LoadRun

USUAL_WORKLOADS = (
    "cold",
    "followup",
    "followup_12mp",
    "moved",
    "screen",
    "stall",
    "decode_1",
    "decode_8",
    "decode_16",
)
WORKLOADS = (*USUAL_WORKLOADS, "camera", "clip", "live")  # not every server takes 16 images

# Each mode's flags and their defaults. argparse's defaults are all None, to show which flags were given.
_WORKLOAD_FLAGS: dict[str, object] = {"workloads": USUAL_WORKLOADS, "repeats": 3}
_LOAD_FLAGS: dict[str, object] = {
    "request_rate": None,
    "seed": 0,
    "goodput": (),
    "extra_body": {},
    "request_timeout": 900,
    "num_prompts": None,
    "output_len": None,
    "ignore_eos": None,
}
_PICTURE_FLAGS: dict[str, object] = {"repeated_media": 0.0, "detail": None}
_QUESTION_DEFAULTS: dict[str, object] = {"num_prompts": 100, "output_len": 32, "ignore_eos": True}
_MODES: dict[str, dict[str, object]] = {
    "the named workloads": _WORKLOAD_FLAGS,
    "--dataset-path": _LOAD_FLAGS | {"dataset_path": None, "verbatim": False},
    "--images": _LOAD_FLAGS | _PICTURE_FLAGS | _QUESTION_DEFAULTS | {"images": None},
    "--request-rate": _LOAD_FLAGS | _PICTURE_FLAGS | _QUESTION_DEFAULTS | {"image_size": (1024, 768)},
}


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("servers", nargs="+", type=_server, metavar="[NAME=]URL", help="such as http://127.0.0.1:8000")
    add("--api-key", action="append", metavar="[NAME=]KEY", help="if the servers, or the named one, want one")
    add("--model", action="append", metavar="[NAME=]MODEL", help="the model to ask for (the first listed)")
    add("--output-json", type=Path, metavar="FILE", help="write every figure and sample")
    add("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf; needs foveal[plots]")

    add = parser.add_argument_group("named workloads, one request at a time (the default)").add_argument
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        metavar="NAME",
        help="of: %(choices)s (all but the last three)",
    )
    add("--repeats", type=within(int, 1), metavar="N", help="each figure is a median of N (3)")

    add = parser.add_argument_group("under load").add_argument
    add("--request-rate", nargs="+", type=_rate, metavar="RATE", help="Poisson arrivals a second, or inf")
    add("--num-prompts", type=within(int, 1, 10**6), metavar="N", help="requests a rate (100, or all lines)")
    add("--seed", type=within(int, 0, 2**63 - 1), metavar="N", help="for the arrivals and repeats (0)")
    add("--goodput", nargs="+", action="extend", type=_goal, metavar="KEY:MS", help="for ttft, tpot or e2el")
    add("--repeated-media", type=within(float, 0, 1), metavar="SHARE", help="share of repeated images (0)")
    add("--images", nargs="+", action="extend", type=Path, metavar="PATH", help="your own files or folders")
    add("--image-size", type=_size, metavar="WxH", help="the size of the generated image (1024x768)")
    add("--detail", choices=("low", "high", "auto", "original"), help="each picture's `detail`")
    add("--dataset-path", type=Path, metavar="FILE", help="JSONL of chat bodies, or an OpenAI batch file")
    add("--verbatim", action="store_true", default=None, help="do not make the file's requests new to caches")
    add("--output-len", type=within(int, 1), metavar="N", help="tokens in an answer (32, or as a line says)")
    add("--ignore-eos", action=argparse.BooleanOptionalAction, help="answer in full (yes, or as a line says)")
    add("--extra-body", type=_fields, metavar="JSON", help="fields for every request; null takes one out")
    add("--request-timeout", type=within(float, 1), metavar="SECONDS", help="for each request (900)")


def run(arguments: argparse.Namespace) -> None:
    settings = _resolve_mode(arguments)
    endpoints = _endpoints(arguments)

    from foveal.tools.bench.outputs import Outputs
    from foveal.tools.bench.workload_run import WorkloadRun

    outputs = Outputs(arguments.output_json, arguments.plot)
    outputs.check([arguments.dataset_path] if arguments.dataset_path else arguments.images or [])
    job = (
        _load_run(arguments, endpoints)
        if arguments.request_rate
        else WorkloadRun(endpoints, list(dict.fromkeys(arguments.workloads)), arguments.repeats)
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    interrupted = True
    try:
        job.measure()
        interrupted = False
    finally:
        if job.results:
            try:
                print(job.text(), flush=True)
            finally:
                outputs.write(job, settings, interrupted)
    if job.failures:
        causes = (f"{name}: {cause}" if len(endpoints) > 1 else cause for name, cause in job.failures.items())
        raise BenchError("\nfoveal: ".join(map(printable, causes)))


def _resolve_mode(arguments: argparse.Namespace) -> dict[str, object]:
    """Reject the flags that the chosen mode would ignore, fill in its defaults, and return its settings."""
    mode = "the named workloads"
    if arguments.request_rate:
        mode = "--images" if arguments.images else "--request-rate"
        mode = "--dataset-path" if arguments.dataset_path else mode
    for name in (name for flags in _MODES.values() for name in flags if name not in _MODES[mode]):
        if getattr(arguments, name) is not None:
            flag = "--" + name.replace("_", "-")
            if not arguments.request_rate:
                raise BenchError(f"{flag} needs --request-rate")
            if name == "verbatim":
                raise BenchError("--verbatim needs --dataset-path")
            other = "--request-rate" if name in _WORKLOAD_FLAGS else mode
            raise BenchError(f"{flag} does not go with {other}")
    for name, default in _MODES[mode].items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    settings = {name: getattr(arguments, name) for name in _MODES[mode]}
    return settings | ({"goodput": dict(arguments.goodput)} if arguments.request_rate else {})


def _endpoints(arguments: argparse.Namespace) -> dict[str, "Endpoint"]:
    from foveal.tools.bench.client import Endpoint

    names = [name for name, _ in arguments.servers]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BenchError(f"two servers are called {twice[0]}; tell them apart with NAME=URL")
    keys, models = _by_server(arguments.api_key or (), names), _by_server(arguments.model or (), names)
    if not all(key.isascii() and key.isprintable() for key in keys.values()):
        raise BenchError("--api-key: a key must be printable ASCII")
    if not all(model.isprintable() for model in models.values()):
        raise BenchError("--model: a name must be printable text")
    return {name: Endpoint(url, models.get(name), keys.get(name)) for name, url in arguments.servers}


def _by_server(values: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Map each server to its value. Only a known name makes `NAME=` a prefix, since a key may contain `=`."""
    general, specific = {}, {}
    for value in values:
        if owner := max((name for name in names if value.startswith(f"{name}=")), key=len, default=None):
            specific[owner] = value[len(owner) + 1 :]
        else:
            general = dict.fromkeys(names, value)
    return general | specific


def _load_run(arguments: argparse.Namespace, endpoints: dict[str, "Endpoint"]) -> "LoadRun":
    from foveal.tools.bench.dataset import read_dataset
    from foveal.tools.bench.load import LoadRun
    from foveal.tools.bench.originals import drawn_original, read_originals
    from foveal.tools.bench.traffic import Questions, Traffic

    count, seed, rates = arguments.num_prompts, arguments.seed, list(dict.fromkeys(arguments.request_rate))
    traffic: Traffic
    if arguments.dataset_path:
        traffic = read_dataset(arguments.dataset_path, count, arguments.verbatim)
        if arguments.verbatim:
            warn("--verbatim: a request that a server has had before may be answered from its caches")
    else:
        originals = (
            read_originals(arguments.images, count + 1, seed)
            if arguments.images
            else [drawn_original(arguments.image_size, seed)]
        )
        traffic = Questions(originals, count, arguments.repeated_media, seed, arguments.detail)
    overrides: dict[str, object] = {}
    if arguments.output_len:
        overrides |= {"max_tokens": arguments.output_len, "max_completion_tokens": None}
    if arguments.ignore_eos is not None:
        overrides["ignore_eos"] = arguments.ignore_eos or None
    overrides |= arguments.extra_body
    return LoadRun(
        endpoints, traffic, rates, seed, overrides, dict(arguments.goodput), arguments.request_timeout
    )


def _server(text: str) -> tuple[str, str]:
    """Parse `[NAME=]URL`. The name ends at the last `=` before the scheme, so it may be `tp=2`."""
    name = text.partition("://")[0].rpartition("=")[0]
    url = text[len(name) :].removeprefix("=")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return printable(name or without_login(url)), url
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not like http://127.0.0.1:8000 or NAME=http://127.0.0.1:8000"
    )


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _rate(text: str) -> float:
    if not _number(text) >= 1e-6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of requests a second above 0, or inf")
    return float(text)


def _goal(text: str) -> tuple[str, float]:
    name, _, ms = text.partition(":")
    if name not in ("ttft", "tpot", "e2el") or not 0 < _number(ms) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not ttft:MS, tpot:MS or e2el:MS, with MS above 0")
    return name, float(ms)


def _size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,4})x([0-9]{1,4})", text)
    if not found or not all(16 <= int(side) <= 8192 for side in found.groups()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1024x768, with sides from 16 to 8192")
    return int(found[1]), int(found[2])


def _fields(text: str) -> dict[str, object]:
    fields = json_object(text)
    if fixed := sorted(fields.keys() & {"messages", "model", "n", "stream"}):
        raise argparse.ArgumentTypeError(f"{fixed[0]!r} is for the benchmark to set")
    return fields
