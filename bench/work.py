"""The least work that the workloads need on a checkpoint, counted from its shapes."""

import io
from pathlib import Path

from foveal.media.options import OptionResolver
from foveal.media.workers.image import probe
from foveal.models.checkpoint import load_checkpoint
from foveal.tools.bench.limits import Work
from foveal.tools.bench.pictures import new_photo
from foveal_engine.kernels.device import choose_placement
from foveal_engine.models.loader import load_model

_TEXT_TOKENS = 14  # of the question and a usual template


def work_of(folder: Path) -> Work:
    """The photo is taken at the checkpoint's own budget."""
    model = load_model(folder, choose_placement("cpu", "auto"), "auto")
    unit_rows, tokens = [], _TEXT_TOKENS
    if (family := load_checkpoint(folder).family) and "image" in family.planners:
        new_photo().save(file := io.BytesIO(), "JPEG")
        options = OptionResolver(family.planners, None, None).resolve("image", [], "image")
        plan = family.planners["image"].plan(probe(file.getvalue()), options)
        unit_rows, tokens = list(plan.unit_rows), tokens + len(plan.tokens)
    attention = sum(
        4 * model.text.num_attention_heads * spec.head_size * min(seen, spec.window or seen)
        for spec in model.kv_shape.attention
        for seen in range(1, tokens + 1)
    )
    return Work(
        encoder_flops=sum(map(model.encoder.flops, unit_rows)) if model.encoder else 0,
        prefill_flops=tokens * model.flops_per_token + attention,
        units=len(unit_rows),
        step_bytes=2 * model.weights_per_token,
    )
