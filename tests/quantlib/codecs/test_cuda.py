"""The Triton kernels against the CPU's: on a GPU where there is one, and otherwise in Triton's interpreter."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import quantlib as ql
from quantlib import codecs
from quantlib.codecs import casts
from quantlib.codecs.devices import has_exact_triton

from ..support import KINDS, assert_same, noise

triton = pytest.importorskip("triton", reason="Triton is not installed.")
cuda = pytest.importorskip("quantlib.codecs.cuda")

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="There is no CUDA device.")
BLOCKS = ["mxfp8", "mxint8", "nvfp4"]


def with_dtypes(names):
    """The interpreter is slow, and rounds to bfloat16 differently from a GPU."""
    every = itertools.product(names, [torch.float32, torch.float16, torch.bfloat16, torch.float64])
    some = zip(names, itertools.cycle([torch.float32, torch.float16]))
    return pytest.mark.parametrize(("name", "dtype"), list(every if HAS_GPU else some), ids=str)


@pytest.fixture
def in_triton(monkeypatch):
    """Call a function of a tensor as a GPU would."""
    if HAS_GPU:
        return lambda function, x, *args, **options: function(x.cuda(), *args, **options).cpu()

    def call(function, x, *args, **options):
        with monkeypatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(casts, "kernels_for", lambda *_, **__: cuda)
            return function(x, *args, **options)

    monkeypatch.setattr(cuda.kernels, "TILE", 1 << 15)
    return call


def every_half(dtype):
    return torch.arange(1 << 16).to(torch.uint16).view(dtype if dtype.itemsize == 2 else torch.bfloat16).to(dtype)


def layouts(dtype):
    image = noise(2, 37, 3, 5).to(dtype)
    return image, image.contiguous(memory_format=torch.channels_last), image[..., ::2]


@with_dtypes(KINDS)
def test_element_formats_give_the_cpus_bits(name, dtype, in_triton):
    cases = [(every_half(dtype), scale) for scale in (1.0, 0.1, 1e-41)]
    cases += [(x, noise(37, 1, 1).abs() + 0.01) for x in layouts(dtype)]
    for x, scale in [*cases, (torch.tensor(0.3, dtype=dtype), 0.1)]:
        assert_same(in_triton(ql.fake_quantize, x, name, scale), ql.fake_quantize(x, name, scale))
    for x, scale in cases if HAS_GPU else cases[1::3]:
        codes = ql.encode(x.nan_to_num(), name, scale)
        assert_same(in_triton(ql.encode, x.nan_to_num(), name, scale), codes)
        assert_same(in_triton(ql.decode, codes, name, scale), ql.decode(codes, name, scale))


@with_dtypes(BLOCKS)
def test_block_formats_give_the_cpus_bits(name, dtype, in_triton):
    cases = [(every_half(dtype), 0), (every_half(dtype).view(256, 256).T.contiguous(), 1), (torch.zeros(3), 0)]
    for x, axis in [*cases, *itertools.product(layouts(dtype), (1, -1))]:
        assert_same(in_triton(ql.fake_quantize, x, name, axis=axis), ql.fake_quantize(x, name, axis=axis))
    x = noise(5, 64).to(dtype)
    assert_same(in_triton(ql.fake_quantize, x, "nvfp4", 0.01), ql.fake_quantize(x, "nvfp4", 0.01))


def test_overflow_and_nan_get_their_codes_or_an_error(in_triton):
    x = torch.tensor([1.0, 1e9, -1e9, float("nan")])
    for name, own in itertools.product(("e4m3fn", "hif8"), (x, -x, -x.half())):
        assert_same(in_triton(ql.encode, own, name, saturate=False), ql.encode(own, name, saturate=False))
    with pytest.raises(ValueError, match="no code for NaN"):
        in_triton(ql.encode, torch.cat([noise(5000), x]), "int8")
    with pytest.raises(ValueError, match="does not use the code 0x7f"):
        in_triton(ql.decode, torch.tensor([1, 0x7F], dtype=torch.uint8), "e4m3")


@needs_gpu
def test_a_repeated_launch_follows_its_new_scale_alignment_and_stream():
    x = noise(4100)
    on_gpu, stream = x.cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for start, scale, name in itertools.product((0, 1, 4, 0), (0.1, 0.3), ("e4m3", "e3m4", "int8", "nvfp4")):
        part = slice(start, start + 4096)
        with torch.cuda.stream(stream if start else None):
            assert_same(ql.fake_quantize(on_gpu[part], name, scale), ql.fake_quantize(x[part], name, scale))


@needs_gpu
@pytest.mark.parametrize("name", ["e4m3", "hif8"])
def test_random_bit_patterns_past_two_billion_elements(name):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("The GPU has too little free memory.")
    bits = torch.randint(-(2**31), 2**31, (1 << 22,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    x = bits.view(torch.float32)
    assert_same(ql.fake_quantize(x.cuda().repeat(513), name, 0.37)[-len(x) :].cpu(), ql.fake_quantize(x, name, 0.37))


@needs_gpu
@pytest.mark.parametrize("name", ["e4m3", "mxfp8", "nvfp4"])
def test_rounding_never_waits_for_the_host(name):
    format, x = ql.get_format(name), noise(8, 70).cuda()
    scale = None if format.block else 0.1
    codecs.simulate(x, format, scale)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = codecs.simulate(x, format, scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(y.cpu(), codecs.simulate(x.cpu(), format, scale))


@pytest.mark.skipif(not has_exact_triton(), reason="with this Triton, CUDA uses torch's operators")
def test_the_kernels_compile_for_a_gpu_with_exact_arithmetic():
    """The interpreter accepts Python that the compiler does not, and hides approximate instructions."""
    script = Path(__file__).with_name("print_gpu_assembly.py")
    assembly = subprocess.check_output([sys.executable, script], text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert sum("div.rn.f32" in kernel for kernel in assembly.split(".entry")) == 6
    assert [word for word in (".ftz", ".approx", "div.full", "fma.rn") if word in assembly] == []
