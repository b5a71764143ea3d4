"""`foveal serve`."""

import argparse
from typing import Any, get_args

from foveal.cli.values import json_object, within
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
    add(
        "--mm-processor-kwargs",
        type=json_object,
        metavar="JSON",
        help="processor options, such as '{\"max_pixels\": 262144}'; a request's own win",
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
    add("--uuid-cache-mb", type=mebibytes, metavar="MB", help="the media that uuids name (1024)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import msgspec
    import uvloop

    from foveal.api.server import bind, serve
    from foveal.download import find_model
    from foveal.media.config import MediaConfig

    with bind(arguments.host, arguments.port) as listener:
        flags: dict[str, Any] = vars(arguments) | {"model": str(find_model(arguments.model))}
        given = {name: value for name, value in flags.items() if value is not None}
        config, media = msgspec.convert(given, EngineConfig), msgspec.convert(given, MediaConfig)
        uvloop.run(serve(config, media, arguments.served_model_name or arguments.model, listener))
