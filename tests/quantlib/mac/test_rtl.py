"""Synthesised netlists of narrow units. `make hardware` checks the full ones."""

import shutil
import subprocess
from functools import cache

import pytest
import torch

from quantlib.mac import Unit, rtl
from quantlib.mac.__main__ import main

LIBRARY = rtl.Library.read()
SMALL = rtl.Design(["int4", "e4m3fn"], Unit(1, summation="aligned", accumulator_bits=16))


def synthesize(verilog):
    return rtl.synthesize(verilog, LIBRARY, multipliers=["alumacc"])


@cache
def small_netlist():
    return synthesize(rtl.verilog(SMALL))


@pytest.mark.parametrize(
    ("formats", "unit"),
    [
        ("int8 e2m5 hif8 bf16", Unit(1, summation="aligned", saturate=True)),
        ("uint8 e5m2_ieee bf16", Unit(1, accumulator_bits=20)),
        ("int8 e4m3fn e5m2", Unit(1, summation="fixed")),
    ],
)
def test_the_netlist_equals_the_reference(formats, unit):
    design = rtl.Design(formats.split(), unit)
    assert rtl.check(synthesize(rtl.verilog(design)), design) > 50_000 * len(design.pairs)


def test_a_planted_fault_fails_the_check():
    netlist = small_netlist()
    assert rtl.check(netlist, SMALL)
    # The first gate of this kind feeds a decoder, and the last the rounding.
    for blif in (netlist.blif.replace(" NAND2 ", " NOR2 ", 1), " NOR2 ".join(netlist.blif.rsplit(" NAND2 ", 1))):
        with pytest.raises(ValueError, match="The netlist does not give"):
            rtl.check(type(netlist)(blif, LIBRARY, 0), SMALL)
    with pytest.raises(ValueError, match="The netlist does not give"):
        rtl.check(netlist, rtl.Design(SMALL.formats, Unit(1, summation="aligned", accumulator_bits=16, window=11)))


def test_energy_counts_what_switches():
    def energy(codes):
        return rtl.energy(small_netlist(), SMALL, codes, codes.flip(1), "e4m3fn", "e4m3fn")

    dense = torch.randint(1, 100, (50, 16), dtype=torch.uint8)
    assert 0 == energy(0 * dense) < energy(dense * (torch.rand(50, 16) < 0.1)) < energy(dense) / 2
    assert energy(dense.repeat(2, 1)) == pytest.approx(energy(dense))


@pytest.mark.skipif(not shutil.which("iverilog"), reason="Icarus Verilog is not installed.")
def test_the_bench_passes_in_a_simulator(tmp_path):
    count = rtl.write_verilog(tmp_path, rtl.Design(["int8", "e4m3fn", "fp16"], Unit(2, summation="aligned")), random=8)
    subprocess.run(["iverilog", "-o", "bench", "bench.v", "mac.v"], cwd=tmp_path, check=True)
    assert f"{count} passed, 0 failed" in subprocess.check_output(["vvp", "bench"], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nf4"], "nf4 has values that FP19"),
        (["mxfp4"], "scale per block"),
        (["int8", "--liberty", __file__], "Liberty"),
    ],
)
def test_the_command_refuses_before_it_writes(tmp_path, capsys, words, cause):
    with pytest.raises(SystemExit):
        main(["rtl", str(tmp_path / "out"), *words])
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
