"""Run the Triton kernels without a GPU: interpret them, or only compile them.

`TRITON_INTERPRET` is no use here. It applies to the whole process once Triton is imported, which torch may
already have done.
"""

import subprocess
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal_engine.worker import graphs

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


@contextmanager
def interpreted():
    triton = pytest.importorskip("triton")
    from triton.runtime import interpreter

    twin = cache(interpreter.InterpretedFunction)

    def run(kernel, *arguments, **options):
        return twin(kernel.fn).run(*arguments, **options)

    def call(kernel, *arguments, **options):
        return twin(kernel.fn).rewrite()(*arguments, **options)

    builtins = interpreter._patch_lang(triton.language.sum.fn)  # those that Triton's own functions call
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.JITFunction, "run", run)
            patch.setattr(triton.JITFunction, "__call__", call)
            yield
    finally:
        builtins.restore()


@contextmanager
def compiled_for(capability, folder):
    """Compile each launch from its real arguments without running it. Yields the distinct binaries."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from foveal_engine.kernels.cuda.programs import attention, experts, grouped, rows, states, tower

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    binaries, launch = {}, triton.JITFunction.run

    def run(kernel, *arguments, warmup, **options):
        binary = launch(kernel, *arguments, warmup=True, **options)
        binaries[binary.hash] = binary

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", run)
        for module in (attention, experts, grouped, rows, states, tower):
            for kernel in vars(module).values():
                if isinstance(kernel, triton.JITFunction):
                    patch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        yield binaries.values()


def spills(binary, folder):
    """Whether a compiled kernel keeps values in memory for lack of registers."""
    from triton import knobs

    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    return b" STACK:0 " not in subprocess.check_output(
        [knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    )


class Capturable(TorchDispatchMode):
    """Refuses what a CUDA graph cannot record: reading a value on the host, or making a tensor there."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype is torch.bool for index in arguments[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if waits or operator in (torch.ops.aten.lift_fresh.default, torch.ops.aten.is_nonzero.default):
            raise RuntimeError(f"a graph cannot record {operator}")
        return operator(*arguments, **options or {})


@contextmanager
def graphs_on_the_cpu():
    """Yields each replay's rows. As a graph does, a replay takes no argument and overwrites one output."""
    sizes = []

    class Recorder:
        def __init__(self, device):
            pass

        def capture(self, run):
            with Capturable():
                out = run()

            def replay():
                sizes.append(len(out))
                return out.copy_(run())

            return replay

    with interpreted(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "Recorder", Recorder)
        patch.setattr("foveal_engine.layers.builder.load_kernel", lambda: None)  # torch's layers, as on a GPU
        yield sizes
