"""Compile through the real launcher, which treats None and 1 as constants, with a driver that only names a GPU."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import quantlib as ql
from quantlib.codecs import casts, cuda
from quantlib.codecs.cuda import kernels


def compile_only(kernel, *arguments, tile=kernels.TILE):
    print(kernel.warmup(*arguments, tile, grid=(1,), **kernels.OPTIONS).asm["ptx"])


triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 80, 32)))
kernels.run, casts.kernels_for = compile_only, lambda *_, **__: cuda
x = torch.ones(4, 64)
ql.fake_quantize(x.bfloat16(), "hif8", 0.5)
ql.decode(ql.encode(x, "e3m0_nosub", torch.ones(4, 1)), "e3m0_nosub")
ql.fake_quantize(x, "mxfp8")
ql.fake_quantize(x, "nvfp4", axis=0)
for name in ("int8", "nvfp4"):
    ql.fake_quantize(x[0, 0], name)
