"""`foveal serve`."""

import argparse
from typing import Any, get_args

from foveal.cli.numbers import within
from foveal_shared.config import DType, EngineConfig, ModelImpl

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def add_to(parser: argparse.ArgumentParser) -> None:
    count, mebibytes = within(int, 1), within(float, 0)
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub name or a folder (%(default)s)",
    )
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=within(int, 0, 65535), default=8000, help="0 takes a free one (%(default)s)")
    add("--served-model-name", metavar="NAME", help="the name that requests use (MODEL)")
    add("--device", help="auto, cpu, cuda or cuda:N (auto: CUDA if there is one)")
    add("--dtype", choices=get_args(DType), help="(auto: the fastest on this device)")
    add("--model-impl", choices=get_args(ModelImpl), help="transformers runs the reference path (auto)")
    add("--max-model-len", type=count, metavar="N", help="tokens of prompt and answer together (the model's)")
    add("--max-num-seqs", type=count, metavar="N", help="choices that run at once (64)")
    add("--max-num-batched-tokens", type=count, metavar="N", help="work in one step (256; 4096 on CUDA)")
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse KV between requests (on)",
    )
    add("--encoder-cache-mb", type=mebibytes, metavar="MB", help="0 turns reuse off (from the free memory)")
    add("--kv-cache-mb", type=mebibytes, metavar="MB", help="(from the free memory)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from foveal.api.server import bind, serve
    from foveal.download import find_model

    with bind(arguments.host, arguments.port) as listener:
        flags: dict[str, Any] = vars(arguments) | {"model": str(find_model(arguments.model))}
        config = EngineConfig(
            **{key: flags[key] for key in EngineConfig.__struct_fields__ if flags[key] is not None}
        )
        uvloop.run(serve(config, arguments.served_model_name or arguments.model, listener))
