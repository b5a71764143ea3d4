"""The flags of the commands that load a model, and the configurations built from them."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, get_args

from msgspec import convert

from foveal.cli.values import (
    context_length,
    json_object,
    lora_module,
    speculative_config,
    token_count,
    within,
)
from foveal.media.config import MediaConfig
from foveal.server.config import ServerConfig
from foveal_shared.config import (
    MAX_ENGINES,
    MAX_STORE_GB,
    MAX_THREADS,
    DType,
    EngineConfig,
    ModelImpl,
    Quantization,
    Runner,
    dtype_named,
)

if TYPE_CHECKING:
    from foveal.runtime.fork_server import ForkServer

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def add_loading_flags(parser: argparse._ActionsContainer, dtype: DType = "auto") -> None:
    add = parser.add_argument
    add("--device", help="auto, cpu, cuda or cuda:N (auto: CUDA if there is one)")
    add(
        "--dtype",
        type=dtype_named,
        choices=get_args(DType),
        default=dtype,
        help="auto is the fastest on this device (%(default)s)",
    )
    add("--quantization", choices=get_args(Quantization), help="round the weights as they load (none)")
    add("--revision", metavar="REV", help="the model's branch, tag or commit on the hub (main)")
    add("--mmproj", metavar="FILE", help="a GGUF model's tower (the one beside it)")
    add("--tokenizer", metavar="MODEL", help="a checkpoint to take the tokenizer and processor from (MODEL)")
    add(
        "--threads",
        type=within(int, 1, MAX_THREADS),
        metavar="N",
        help="CPU threads (the cores that this process may use)",
    )
    add("--model-impl", choices=get_args(ModelImpl), help="transformers runs the reference path (auto)")
    add(
        "--trust-remote-code", action="store_true", help="run the Python files that come with a model (never)"
    )


def add_engine_flags(parser: argparse.ArgumentParser, dtype: DType = "auto") -> None:
    """Add the model and the flags that `serve`, `run-batch` and `drill` share."""
    add, seconds = parser.add_argument, within(float, 1)
    add(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help=f"a hub name, a folder, a GGUF file or OWNER/MODEL:Q4_K_M ({DEFAULT_MODEL})",
    )
    add_loading_flags(parser, dtype)
    add("--engine-timeout", type=seconds, metavar="S", help="timeout for a silent engine (10)")
    add("--stall-timeout", type=seconds, metavar="S", help="timeout for work that finishes no layer (60)")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `serve` and `run-batch` share."""
    add, count, mebibytes = parser.add_argument, within(int, 1), within(float, 0)
    add(
        "--served-model-name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the names that requests use; replies carry the first (MODEL)",
    )
    add_engine_flags(parser)
    add("--runner", choices=get_args(Runner), help="pooling makes a generating model embed (auto)")
    add(
        "--lora-modules",
        nargs="+",
        action="extend",
        type=lora_module,
        metavar="NAME=PATH",
        help="PEFT adapters, from folders or the hub, that requests choose by their names",
    )
    add("--max-lora-rank", type=count, metavar="N", help="refuse an adapter of a higher rank (no limit)")
    add("--enable-lora", action="store_true", help="vLLM's flag; it changes nothing")
    add("--chat-template", metavar="FILE", help="a Jinja file, or the template's text (the model's)")
    add(
        "--max-model-len",
        type=context_length,
        metavar="N",
        help="tokens of prompt and answer together, such as 8192 or 8K (the model's)",
    )
    add("--max-num-seqs", type=count, metavar="N", help="choices that run at once (64)")
    add("--max-num-batched-tokens", type=token_count, metavar="N", help="tokens a step (256; 4096 on CUDA)")
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse KV between requests (on)",
    )
    add(
        "--speculative-config",
        type=speculative_config,
        metavar="JSON",
        help="a draft model, an MTP head, or '{\"num_speculative_tokens\": 0}' for no drafts (15, by lookup)",
    )
    add("--encoder-cache-mb", type=mebibytes, metavar="MB", help="0 turns reuse off (from the free memory)")
    add("--kv-cache-mb", type=mebibytes, metavar="MB", help="the KV cache's size (from the free memory)")
    add(
        "--gpu-memory-utilization",
        type=within(float, 0.01, 1),
        metavar="SHARE",
        help="the share of a GPU's memory that the weights and caches are sized within (all that is free)",
    )
    add(
        "--mm-processor-kwargs",
        type=json_object,
        metavar="JSON",
        help="processor options, such as '{\"max_pixels\": 262144}'; a request can override them",
    )
    add("--media-io-kwargs", type=json_object, metavar="JSON", help="vLLM's spelling of fps and num_frames")
    add("--allowed-local-media-path", metavar="DIR", help="where file: URLs may point (nowhere)")
    add(
        "--allowed-media-domains",
        nargs="+",
        action="extend",
        metavar="HOST",
        help="the only hosts to fetch from (any public one)",
    )
    add(
        "--limit-mm-per-prompt",
        type=json_object,
        metavar="JSON",
        help="items in a prompt, such as '{\"image\": 4}' (1024 of each)",
    )
    add(
        "--engines",
        "--data-parallel-size",
        type=within(int, 1, MAX_ENGINES),
        metavar="N",
        help="engine processes, each with one GPU or a share of the CPU cores (1)",
    )
    add(
        "--backend",
        action="append",
        metavar="URL",
        help="a worker to run on instead, as vllm://, sglang:// or trtllm://HOST:PORT; repeat it for more",
    )
    add(
        "--share-worker-caches",
        action="store_true",
        help="let tenants share a worker that cannot keep them apart (never)",
    )
    add(
        "--store",
        metavar="DIR|URL",
        help="a folder or redis://HOST that keeps work for restarts and other servers",
    )
    add(
        "--store-max-gb",
        type=within(float, 0, MAX_STORE_GB),
        metavar="GB",
        help="the store's size limit (10)",
    )
    add("--uuid-cache-mb", type=mebibytes, metavar="MB", help="memory for media sent with a uuid (1024)")
    add("--response-cache-mb", type=mebibytes, metavar="MB", help="memory for previous_response_id (256)")


def take_model_from_names(arguments: argparse.Namespace) -> None:
    """In `--served-model-name NAME MODEL`, the flag has taken both words."""
    is_given = arguments.model is not DEFAULT_MODEL or vars(arguments).get("config")
    if not is_given and len(arguments.served_model_name or ()) > 1:
        arguments.model = arguments.served_model_name.pop()


@contextmanager
def early_fork_server(arguments: argparse.Namespace) -> Iterator["ForkServer"]:
    """Start the engine's fork server first, so that its slow imports overlap the rest of the start."""
    from foveal.backends.local.process import engine_fork_server

    config = convert(_given(arguments), EngineConfig)
    with closing(engine_fork_server(config)) as fork_server:
        if not config.backend:
            fork_server.start()
        yield fork_server


def read_configs(arguments: argparse.Namespace) -> tuple[EngineConfig, MediaConfig, ServerConfig]:
    """Build the configurations from the flags, downloading the model if needed."""
    from foveal.models.download import with_models_found

    given = _given(arguments)
    names = tuple(dict.fromkeys(given.get("served_model_name") or [arguments.model]))
    given["served_model_name"] = names
    config = with_models_found(convert(given, EngineConfig))
    return config, convert(given, MediaConfig), convert(given, ServerConfig)


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if value is not None}
