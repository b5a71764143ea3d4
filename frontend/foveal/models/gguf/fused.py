"""Cut a decoder's fused tensors into those that they were joined from.

A tensor's outputs lie one after another, so each part is a range of its bytes.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from foveal.models.gguf.header import Header
from foveal_shared.weights import GgufTensor


def unfused(model: Header) -> Header:
    return replace(model, tensors=dict(part for name in model.tensors for part in _parts(model, name)))


def _parts(model: Header, name: str) -> Iterator[tuple[str, GgufTensor]]:
    tensor = model.tensors[name]
    stem, _, last = name.rpartition(".")
    prefix, _, kind = stem.rpartition(".")

    def inputs_of(other: str) -> int:
        found = model.tensors.get(f"{prefix}.{other}.weight")
        return found.shape[-1] if found else 0

    outputs, sizes = tensor.shape[0], {}
    if kind == "ssm_beta_alpha":
        sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), outputs // 2)
    elif kind == "attn_qkv_gate":
        sizes = {"attn_qkv": outputs - inputs_of("ssm_out"), "attn_gate": inputs_of("ssm_out")}
    elif kind == "attn_qkv":  # a recurrent layer has no such output, and keeps the tensor whole
        queries = inputs_of("attn_output") * (1 + model.architecture.startswith("qwen35"))  # with their gates
        sizes = {"attn_q": queries} | dict.fromkeys(("attn_k", "attn_v"), (outputs - queries) // 2)
    if sum(sizes.values()) != outputs or min(sizes.values(), default=0) <= 0:
        yield name, tensor
        return
    offset, each = tensor.offset, tensor.size // outputs
    for part, count in sizes.items():
        shape = count, *tensor.shape[1:]
        yield f"{prefix}.{part}.{last}", tensor._replace(offset=offset, size=count * each, shape=shape)
        offset += count * each
