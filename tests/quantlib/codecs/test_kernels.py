"""The compiled kernels against the same rule run by torch's operators, over layouts and threads."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import quantlib as ql
from quantlib import codecs
from quantlib.codecs import constants, cpu

from ..support import assert_same, needs_compile, noise

FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def by_operators(function, *args, **options):
    with mock.patch.object(cpu, "TYPES", set()):
        return function(*args, **options)


def assert_paths_agree(x, name, scale):
    y, codes = ql.fake_quantize(x, name, scale), ql.encode(x, name, scale)
    assert_same(y, by_operators(ql.fake_quantize, x, name, scale))
    assert_same(codes, by_operators(ql.encode, x, name, scale))
    assert_same(ql.decode(codes, name, scale).to(x.dtype), y)


@st.composite
def views(draw, lengths):
    """A tensor in any axis order, whole, sliced or expanded."""
    shape = draw(st.lists(st.sampled_from(lengths), max_size=4).filter(lambda shape: math.prod(shape) < 20_000))
    x = noise(*shape).permute(draw(st.permutations(range(len(shape)))))
    kind = draw(st.sampled_from(["whole", "whole", "sliced", "expanded"])) if shape else "whole"
    return {"whole": lambda: x, "sliced": lambda: x[..., 1::2], "expanded": lambda: x[:1].expand(x.shape)}[kind]()


@seeded
@given(views([7, 2, 3, 1, 40, 0]), st.sampled_from(["e4m3fn", "hif8"]), st.data())
def test_any_layout_with_any_broadcast_scale(x, name, data):
    shape = [data.draw(st.sampled_from([length, 1])) for length in x.shape][data.draw(st.integers(0, x.ndim)) :]
    scale = noise(*shape[::-1]).abs().add(0.01).permute(list(range(len(shape)))[::-1])
    assert_paths_agree(x, name, scale.expand(x.shape) if data.draw(st.booleans()) else scale)


@seeded
@given(views([33, 3, 1, 16, 70, 0]), st.sampled_from(["mxfp8", "nvfp4"]), st.sampled_from(FLOAT_TYPES), st.data())
def test_blocks_along_any_axis_of_any_layout(x, name, dtype, data):
    x, axis = x.to(dtype), data.draw(st.integers(-max(x.ndim, 1), max(x.ndim, 1) - 1))
    assert_same(ql.fake_quantize(x, name, axis=axis), by_operators(ql.fake_quantize, x, name, axis=axis))


@pytest.mark.parametrize("block", [8, 24, 128])
def test_other_block_sizes(block):
    format = replace(ql.get_format("mxfp8"), name="mine", block=block)
    for x in (noise(9, 384), noise(9, 200)):
        assert_same(ql.fake_quantize(x, format), by_operators(ql.fake_quantize, x, format))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", ["e4m3fn", "hif8"])
def test_runs_just_around_each_vector_width(name, dtype):
    for length in (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 255, 256, 257, 513):
        x = noise(3, length).to(dtype)
        for scale in (0.3, noise(3, 1).abs() + 0.01, noise(3, length).abs() + 0.01):
            assert_paths_agree(x, name, scale)


@pytest.mark.parametrize("position", [0, 7, 8, 30, 31, 32, 255, 256, 299])
def test_one_bad_element_is_found_in_any_lane(position):
    where = torch.tensor(position)
    for name, saturate, bad in (("int8", True, math.nan), ("e4m3", True, -math.nan), ("e4m3", False, 1e9)):
        with pytest.raises(ValueError, match="has no code"):
            ql.encode(torch.ones(300).index_fill(0, where, bad), name, saturate=saturate)
    for name, bad in (("int8", 0x80), ("int4", 0x10), ("e4m3", 0xF8), ("e2m1fn", 0x10), ("e4m3_nosub", 0x81)):
        with pytest.raises(ValueError, match=f"does not use the code {bad:#04x}"):
            ql.decode(torch.zeros(300, dtype=torch.uint8).index_fill(0, where, bad), name)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_threads_split_the_work_anywhere(layout, two_threads):
    x = noise(3, 41, 47, 45).contiguous(memory_format=layout)
    for shape in ((), (41, 1, 1), (3, 1, 1, 1), (45,)):
        assert_paths_agree(x, "hif8", noise(*shape).abs() + 0.01)
    for name, axis in (("mxfp4", 1), ("nvfp4", 1), ("nvfp4", -1), ("mxfp4", 0)):
        y = ql.fake_quantize(x, name, axis=axis)
        assert_same(y, by_operators(ql.fake_quantize, x, name, axis=axis))
        assert y.stride() == x.stride()
    assert torch.get_num_threads() == 2
    for position in (0, -1):
        with pytest.raises(ValueError, match="NaN"):
            ql.encode(x.flatten().index_fill(0, torch.tensor(position), math.nan), "e4m3")


def test_a_large_result_is_an_ordinary_tensor():
    tile = noise(1, 8, 32, 32)
    x = tile.repeat(1025, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    y = ql.fake_quantize(x, "e4m3")
    assert y.stride() == x.stride()
    assert torch.equal(y.add_(1), ql.fake_quantize(tile, "e4m3").add(1).expand_as(y))
    assert y.resize_(y.numel() + 1).numel() == x.numel() + 1


def test_lazily_negated_views():
    x = torch.complex(noise(1), noise(1)).conj().imag
    assert x.is_neg()
    for name in ("e4m3", "mxfp8"):
        assert_same(ql.fake_quantize(x, name), ql.fake_quantize(x.resolve_neg(), name))


def test_a_new_process_compiles_nothing():
    work = "import torch, quantlib as ql; x = torch.ones(3, 2); ql.encode(x, 'int8'); ql.fake_quantize(x, 'mxfp8')"
    work += "; ql.fake_quantize(x, 'e4m3'); ql.fake_quantize(x.T, 'e5m2')"
    exec(work)
    logging = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    output = subprocess.check_output([sys.executable, "-c", work], text=True, env=logging)
    assert (output.count("data loaded"), output.count("data saved")) == (3, 0)


def quantize_batch(batch):
    return ql.fake_quantize(torch.stack(batch), "e4m3")


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_data_loader_workers_fork_after_the_threads_have_run(two_threads):
    x = noise(4, 1 << 16)
    expected = ql.fake_quantize(x, "e4m3")
    loader = DataLoader(x, 2, num_workers=2, collate_fn=quantize_batch, multiprocessing_context="fork", timeout=60)
    assert torch.equal(torch.cat(list(loader)), expected)


class Rounding(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.format = ql.get_format(name)

    def forward(self, x):
        return codecs.simulate(x, self.format, None if self.format.block else 0.1)


needs_batched_views = pytest.mark.skipif(
    not torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched"),
    reason="this torch cannot vmap a view as another dtype",
)


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("e2m4", lambda model, x: torch.export.export(model, (x,)).module()),
        pytest.param(
            "nvfp4", lambda model, x: torch.compile(model, backend="eager", fullgraph=True), marks=needs_compile
        ),
        pytest.param("hif8", lambda model, x: torch.vmap(model), marks=needs_batched_views),
    ],
    ids=["export", "compile", "vmap"],
)
def test_tracers_see_the_rounding_and_leave_nothing_behind(name, transform):
    constants.grid_numbers.cache_clear()
    model, x = Rounding(name), noise(3, 40)
    traced = transform(model, torch.zeros_like(x))
    assert_same(traced(x), model(x))
    assert_same(by_operators(model, x), model(x))


CAST = "import torch, quantlib as ql; cast = lambda: ql.fake_quantize(torch.full((1 << 18,), 0.3), 'e2m1fn')"


def test_a_cast_needs_no_writable_folder():
    script = f"import numba.core.caching as c; c.CacheImpl._locator_classes = []; {CAST}; assert cast()[0] == 0.5"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_threads_cast_at_once_under_numbas_workqueue():
    pool = "from concurrent.futures import ThreadPoolExecutor as Pool; torch.set_num_threads(2)"
    script = f"{CAST}; {pool}; assert all(Pool(2).map(lambda _: (cast() == 0.5).all(), range(200)))"
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"})
