"""The Triton source that torch.compile generates for a GPU, run without one in Triton's interpreter."""

import contextlib
import inspect
import runpy
from unittest import mock

import numpy as np
import pytest
import torch

import quantlib as ql
from quantlib import launch

triton = pytest.importorskip("triton", reason="Triton is not installed.")


def generated_source(x, format, scale):
    """Inductor writes Triton for CPU tensors too. It cannot build that, so stop it once the source exists."""
    from torch._inductor.codegen.triton import TritonScheduling
    from torch._inductor.exc import InductorError

    with (
        torch._inductor.config.patch(cpu_backend="triton", compile_threads=1),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        mock.patch.object(TritonScheduling, "define_kernel", side_effect=StopIteration) as define_kernel,
        contextlib.suppress(InductorError),
    ):
        launch.round_fused(x, format, scale)
    return define_kernel.call_args.args[0]


# Between them, these take every branch of the rule.
@pytest.mark.parametrize(
    ("name", "dtype", "scales"),
    [("hif8", torch.float16, [1.0, 0.1, 3.0, 1e-41]), ("e3m0_nosub", torch.float32, [0.25])],
)
def test_one_kernel_gives_the_cpus_bits(name, dtype, scales, tmp_path):
    from triton.runtime.interpreter import InterpretedFunction

    format, scale = ql.get_format(name), torch.tensor(scales)[:, None]
    x = torch.arange(1 << 16).to(torch.uint16).view(torch.float16).to(dtype).repeat(2, len(scales), 1)
    source = generated_source(x, format, scale)
    assert "div_rn" in source
    assert "'disable_ftz': True" in source
    imports = "import triton\nimport triton.language as tl\nfrom triton.language import math as tl_math\n"
    (tmp_path / "kernel.py").write_text(f"{imports}def kernel{source.partition('def Placeholder.KERNEL_NAME')[2]}")
    kernel, y = runpy.run_path(tmp_path / "kernel.py")["kernel"], torch.empty_like(x)
    inputs = {"in_ptr0": x, "in_ptr1": scale, "in_ptr2": launch.constants_for(format, x)}
    known = inputs | {"ks0": x.shape[-1], "ks1": len(scales), "xnumel": x.numel(), "XBLOCK": 1 << 16}
    arguments = [y if "out_ptr" in key else known[key] for key in inspect.signature(kernel).parameters]
    with np.errstate(all="ignore"):
        InterpretedFunction(kernel)[(x.numel() >> 16,)](*arguments)
    expected = ql.fake_quantize(x, format, scale)
    assert torch.equal(y.isnan(), expected.isnan())
    assert y[~y.isnan()].numpy().tobytes() == expected[~y.isnan()].numpy().tobytes()
