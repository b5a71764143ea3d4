"""`python bench/gpu.py`: the engine beside transformers' `generate` on a GPU, with random weights.

Nothing is downloaded. Each model is written to a temporary folder, which needs 16 GB, and the engine is
driven through its socket, with no frontend. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, TypeVar
from uuid import uuid4

import torch
import transformers
import uvloop
import zmq.asyncio
from msgspec.structs import replace
from torch import Tensor
from verdicts import Target, judge

from foveal_engine.core import Core
from foveal_engine.kernels.device import Placement, check_device, choose_placement
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.towers.tiles import SmolVLMTower
from foveal_engine.scheduler.batch import Batch, Encode
from foveal_engine.scheduler.cache.encoder import Entry
from foveal_engine.startup import start_engine
from foveal_engine.worker.rates import read_bandwidth
from foveal_engine.worker.thread import RunnerThread
from foveal_shared.config import EngineConfig, SpeculativeConfig
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Failed, Pixels, Span, Submit, Token, Unit
from foveal_shared.sampling import SamplingParams
from foveal_shared.wire import open_socket, pack_command, unpack_events

VISION, TEXT, SMALL = "SmolVLM2-2.2B", "Llama 3 8B", "Qwen3.5-0.8B"
HYBRID, MIXTURE = "Qwen3.5, 4 layers", "Gemma 4, 6 layers"
# The defaults that each family publishes. Those of Qwen are Qwen3-VL's.
QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
SAMPLING: dict[str, dict[str, Any]] = {
    VISION: {"temperature": 0},
    TEXT: {"temperature": 0.6, "top_p": 0.9},
    SMALL: QWEN,
    HYBRID: QWEN,
    MIXTURE: {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
}
PROMPT = 32  # tokens of text
TILES = 13  # of one photo
STREAMS = 64
IMAGE_TOKEN = 0
H100_TFLOPS = 989  # dense bfloat16, SXM

T = TypeVar("T")
library: Any = transformers


@dataclass(frozen=True)
class Scale:
    configs: dict[str, ModelConfig]
    tokens: int  # of each stream
    long_prompt: int
    repeats: int


def shapes(tiny: bool) -> Scale:
    def layers(*sizes: int) -> dict[str, int]:
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
        return dict(zip(names, (2, 32, 64, 4) if tiny else sizes, strict=True))

    def decoder(body: dict[str, int], group: int, vocab_size: int) -> ModelConfig:
        return library.LlamaConfig(
            **body,
            num_key_value_heads=body["num_attention_heads"] // group,
            vocab_size=256 if tiny else vocab_size,
            max_position_embeddings=2048,
            eos_token_id=None,
        )

    vision = library.SmolVLMConfig(
        vision_config=layers(27, 1152, 4304, 16) | {"image_size": 86 if tiny else 384, "patch_size": 14},
        text_config=decoder(layers(24, 2048, 8192, 32), 1, 49_280),
        scale_factor=3,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=None,
        tie_word_embeddings=False,
    )
    configs = {VISION: vision, TEXT: decoder(layers(32, 4096, 14_336, 32), 4, 128_256), **recent(tiny)}
    return Scale(configs, 4, 70, repeats=1) if tiny else Scale(configs, 128, 2000, repeats=3)


def recent(tiny: bool) -> dict[str, ModelConfig]:
    """Qwen3.5-0.8B's decoder, and the first layers of Qwen3.5-35B-A3B and Gemma 4 26B-A4B."""

    def size(published: int) -> int:
        """Tiny rows are whole 16 bytes in bfloat16, as the product of transformers' experts needs."""
        return min(max(published // 256, 1) * 8, 32) if tiny else published

    usual = {"num_attention_heads": 16, "max_position_embeddings": 2048, "eos_token_id": None}
    qwen = usual | {
        "head_dim": size(256),
        "num_key_value_heads": 2,
        "linear_num_key_heads": 1 if tiny else 16,
        "linear_key_head_dim": size(128),
        "linear_value_head_dim": size(128),
        "vocab_size": 256 if tiny else 248_320,
    }
    small = library.Qwen3_5TextConfig(
        **qwen | {"num_attention_heads": 8},
        num_hidden_layers=4 if tiny else 24,
        hidden_size=size(1024),
        intermediate_size=size(3584),
        linear_num_value_heads=1 if tiny else 16,
        tie_word_embeddings=True,
    )
    hybrid = library.Qwen3_5MoeTextConfig(
        **qwen,
        num_hidden_layers=4,
        hidden_size=size(2048),
        linear_num_value_heads=2 if tiny else 32,
        num_experts=size(256),
        num_experts_per_tok=8,
        moe_intermediate_size=size(512),
        shared_expert_intermediate_size=size(512),
    )
    mixture = library.Gemma4TextConfig(
        **usual,
        num_hidden_layers=6,
        hidden_size=size(2816),
        intermediate_size=size(2112),
        head_dim=size(256),
        global_head_dim=size(512),
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=size(1024),
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=size(128),
        top_k_experts=8,
        moe_intermediate_size=size(704),
        final_logit_softcapping=30.0,
        vocab_size=256 if tiny else 262_144,
    )
    return {SMALL: small, HYBRID: hybrid, MIXTURE: mixture}


@dataclass(frozen=True)
class Job:
    """Streams that start together. The tiles are those of the one stream, and open its prompt."""

    prompts: Tensor  # [streams, tokens]
    tokens: int
    tiles: Tensor | None = None  # uint8, [tiles, channels, side, side]
    repeats: bool = False  # its answer is one token over and over, so that every draft is right


def streams(config: ModelConfig, count: int, tokens: int, prompt: int = PROMPT) -> Job:
    return Job(torch.randint(IMAGE_TOKEN + 1, config.get_text_config().vocab_size, (count, prompt)), tokens)


def repetition(config: ModelConfig, tokens: int) -> Job:
    return Job(streams(config, 1, tokens).prompts, tokens, repeats=True)


def rows_of_a_tile(config: ModelConfig) -> int:
    return SmolVLMTower(config).blank(0).unit.rows


def photo(config: ModelConfig) -> Job:
    side = config.vision_config.image_size
    tiles = torch.randint(256, (TILES, 3, side, side), dtype=torch.uint8)
    placeholders = torch.full((1, TILES * rows_of_a_tile(config)), IMAGE_TOKEN)
    return Job(torch.cat([placeholders, streams(config, 1, 1).prompts], 1), 1, tiles)


class Generate:
    """transformers, with its default attention and cache. Its inputs are on the device before it starts."""

    def __init__(self, config: ModelConfig, placement: Placement, sampling: dict[str, Any]) -> None:
        loader = "AutoModelForImageTextToText" if hasattr(config, "vision_config") else "AutoModelForCausalLM"
        with placement.device:
            self.model = getattr(library, loader).from_config(config, dtype=placement.dtype).eval()
        self._placement = placement
        self._sampling = {"do_sample": True, "top_k": 0} | sampling if sampling["temperature"] else {}

    @property
    def step_bytes(self) -> int:
        """The weights that one stream's step reads: no embedding table, and only its own experts."""
        decoder = self.model.get_decoder()
        parts = (decoder.layers, decoder.norm, self.model.get_output_embeddings())
        top = getattr(decoder.config, "num_experts_per_tok", None) or getattr(
            decoder.config, "top_k_experts", 0
        )
        return sum(
            (weight[:top] if ".experts." in name else weight).nbytes
            for part in parts
            for name, weight in part.named_parameters()
        )

    def seconds(self, job: Job) -> float:
        device, prompts = self._placement.device, job.prompts.to(self._placement.device)
        inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        if job.tiles is not None:
            inputs["pixel_values"] = (job.tiles[None] / 127.5 - 1).to(device, self._placement.dtype)
        check_device(device)
        start = time.perf_counter()
        out = self.model.generate(**inputs, **self._sampling, use_cache=True, max_new_tokens=job.tokens).cpu()
        assert out.shape[1] == prompts.shape[1] + job.tokens, "a stream ended early"
        return time.perf_counter() - start


class Foveal:
    """The engine's own loop and thread, in this process. The loop runs while a job does."""

    def __init__(self, settings: EngineConfig, config: ModelConfig, sampling: dict[str, Any]) -> None:
        self._config, self._thread, self._loop = config, RunnerThread(), uvloop.new_event_loop()
        self._sampling = sampling
        self._engine = self._on_thread(start_engine, settings)
        self._context = zmq.asyncio.Context()
        self._socket, other_end = open_socket(self._context), open_socket(self._context)
        self._socket.bind("inproc://engine")
        other_end.connect("inproc://engine")
        self._core = self._loop.create_task(Core(self._engine, other_end, self._thread).run())

    @property
    def flops_per_row(self) -> float:
        encoder, rows = self._engine.runner.model.encoder, rows_of_a_tile(self._config)
        return encoder.flops(rows) / rows if encoder else 0

    def close(self) -> None:
        self._core.cancel()
        self._loop.run_until_complete(asyncio.wait([self._core]))
        self._context.destroy()
        self._thread.close()
        self._loop.close()

    def seconds(self, job: Job) -> float:
        pixels = self._pixels(job)
        units = tuple(tile.unit for tile in pixels)
        spans = tuple(Span(index * unit.rows, unit.rows, index) for index, unit in enumerate(units))
        bias = {1: 100.0} if job.repeats else None
        sampling = SamplingParams(**self._sampling, logit_bias=bias, seed=0, max_tokens=job.tokens)
        submits = [
            Submit(tokens=prompt, sampling=sampling, units=units, spans=spans, pixels=pixels)
            for prompt in job.prompts.tolist()
        ]
        start = time.perf_counter()
        tasks = [self._core, self._loop.create_task(self._serve(submits))]
        done, _ = self._loop.run_until_complete(asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))
        for task in done:
            task.result()
        return time.perf_counter() - start

    def encoder_seconds(self, job: Job) -> float:
        """From pixels in main memory to rows, as one step."""
        batch = Batch([Encode(Entry(pixels.unit, pixels), range(1)) for pixels in self._pixels(job)])
        start = time.perf_counter()
        for message in self._on_thread(self._engine.runner.run, batch).failed_entries.values():
            raise RuntimeError(message)
        return time.perf_counter() - start

    def _on_thread(self, function: Callable[..., T], argument: object) -> T:
        async def call() -> T:
            return await self._thread.call(function, argument)

        return self._loop.run_until_complete(call())

    async def _serve(self, submits: list[Submit]) -> None:
        for index, submit in enumerate(submits):
            await self._socket.send_multipart(pack_command(str(index), submit))
        unfinished = len(submits)
        while unfinished:
            for event in unpack_events(await self._socket.recv()):
                if isinstance(event, Failed):
                    raise RuntimeError(event.message)
                unfinished -= isinstance(event, Token) and event.finish_reason is not None

    def _pixels(self, job: Job) -> tuple[Pixels, ...]:
        if job.tiles is None:
            return ()
        shape, half = tuple(job.tiles.shape[1:]), (127.5,) * 3
        rows = rows_of_a_tile(self._config)
        return tuple(
            Pixels(Unit(UnitKey(uuid4().bytes), rows), shape, half, half, memoryview(tile.numpy().tobytes()))
            for tile in job.tiles
        )


def typical(seconds: Callable[[Job], float], new_job: Callable[[], Job], scale: Scale) -> float:
    """The median after one warm-up. Every job is new, so no cache serves it."""
    return median([seconds(new_job()) for _ in range(1 + scale.repeats)][1:])


def workloads(side: Generate | Foveal, config: ModelConfig, scale: Scale) -> Iterator[tuple[str, float]]:
    for count in (1, STREAMS):
        seconds = typical(side.seconds, partial(streams, config, count, scale.tokens), scale)
        yield f"decode_{count}, tokens/s", count * scale.tokens / seconds
    yield "first token, ms", 1000 * typical(side.seconds, partial(streams, config, 1, 1), scale)
    if hasattr(config, "vision_config"):
        yield "cold, ms", 1000 * typical(side.seconds, partial(photo, config), scale)
    else:
        seconds = typical(side.seconds, partial(streams, config, 1, 1, scale.long_prompt), scale)
        yield "prefill, tokens/s", scale.long_prompt / seconds


def measure(name: str, placement: Placement, scale: Scale, bandwidth: float) -> dict[str, dict[str, float]]:
    """Each column's figures by workload. One side is on the device at a time."""
    config, sampling = scale.configs[name], SAMPLING[name]
    with tempfile.TemporaryDirectory(prefix="foveal-gpu-") as folder:
        peer = Generate(config, placement, sampling)
        theirs = dict(workloads(peer, config, scale))
        limits = {"decode_1, tokens/s": bandwidth / peer.step_bytes}
        peer.model.save_pretrained(folder, max_shard_size="4GB")
        del peer
        gc.collect()
        settings = EngineConfig(model=folder, device=str(placement.device), max_num_seqs=STREAMS)
        if not sampling["temperature"]:  # on random weights a greedy answer repeats itself
            settings = replace(settings, speculative_config=SpeculativeConfig(num_speculative_tokens=0))
        with closing(Foveal(settings, config, sampling)) as engine:
            ours = dict(workloads(engine, config, scale))
            if hasattr(config, "vision_config"):
                flops = engine.flops_per_row * int((photo(config).prompts == IMAGE_TOKEN).sum())
                seconds = typical(engine.encoder_seconds, partial(photo, config), scale)
                ours["encoder, TFLOP/s"] = flops / seconds / 1e12
            else:
                seconds = typical(engine.seconds, partial(repetition, config, scale.tokens), scale)
                ours["drafted, tokens/s"] = scale.tokens / seconds
        columns = {"Foveal": ours, "transformers": theirs, "limit": limits}
        if name == TEXT:
            del engine
            gc.collect()
            with closing(Foveal(replace(settings, quantization="int4"), config, sampling)) as engine:
                columns["Foveal, int4"] = dict(workloads(engine, config, scale))
    return columns


def print_table(name: str, columns: dict[str, dict[str, float]]) -> None:
    print(f"\n{name:<24}" + "".join(f"{column:>14}" for column in columns))
    for workload in columns["Foveal"]:
        cells = (f"{column[workload]:.5g}" if workload in column else "" for column in columns.values())
        print(f"{workload:<24}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the command with tiny models on the CPU")
    parser.add_argument("--peak-tflops", type=float, default=H100_TFLOPS, help="default: an H100 SXM's")
    parser.add_argument("--only", nargs="+", choices=SAMPLING, default=SAMPLING, help="of the shapes (all)")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device; --tiny tries the command on the CPU")
    placement, scale = choose_placement("cpu" if options.tiny else "cuda", "auto"), shapes(options.tiny)
    library.logging.disable_progress_bar()
    torch.manual_seed(0)
    bandwidth = read_bandwidth(placement.device)
    versions = f"torch {torch.__version__}, transformers {library.__version__}"
    print(f"{placement}; {bandwidth / 1e9:.0f} GB/s; {versions}")
    tables = {}
    for name in options.only:
        tables[name] = measure(name, placement, scale, bandwidth)
        if name == VISION:
            tables[name]["limit"]["encoder, TFLOP/s"] = options.peak_tflops
        print_table(f"{name}, tiny" if options.tiny else name, tables[name])
        gc.collect()

    def target(name: str, workload: str, column: str, bound: float) -> Target:
        table = None if options.tiny else tables.get(name)
        ratio = table["Foveal"][workload] / table[column][workload] if table else None
        return f"{name}: {workload.partition(',')[0]} / {column}", ratio, "at least", bound

    print()
    judge(
        [
            target(TEXT, "decode_1, tokens/s", "limit", 0.8),
            target(VISION, "encoder, TFLOP/s", "limit", 0.5),
            *(target(name, f"decode_{STREAMS}, tokens/s", "transformers", 5) for name in (VISION, TEXT)),
        ]
    )


if __name__ == "__main__":
    main()
