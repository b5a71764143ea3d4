"""Run the Triton kernels without a GPU: interpret them, or only compile them.

`TRITON_INTERPRET` is no use here. It applies to the whole process once Triton is imported, which torch may
already have done.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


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

    from foveal_engine.kernels.cuda import programs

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
        for kernel in (programs.attend, programs.merge):
            patch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        yield binaries.values()
