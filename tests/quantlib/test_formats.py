"""What each format is, apart from any rounding."""

import copy
import csv
import pickle
from pathlib import Path

import pytest
import torch

import quantlib as ql
from quantlib.formats import FORMAT_NAMES, minifloat

GOLDEN_HIF8 = Path(__file__).parents[3] / "shared" / "golden" / "hif8_codes.csv"


@pytest.mark.parametrize(
    ("name", "bits", "largest", "smallest"),
    [
        ("e5m2", 8, 57344, 2**-16),
        ("e4m3", 8, 240, 2**-9),
        ("e3m4", 8, 15.5, 2**-6),
        ("e2m5", 8, 3.9375, 2**-5),
        ("e3m2", 6, 14, 2**-4),
        ("e2m3", 6, 3.75, 2**-3),
        ("e4m3fn", 8, 448, 2**-9),
        ("e3m2fn", 6, 28, 2**-4),
        ("e2m3fn", 6, 7.5, 2**-3),
        ("e2m1fn", 4, 6, 2**-1),
        ("e1m2fn", 4, 3.5, 2**-1),
        ("e3m0fn", 4, 16, 2**-2),
        ("e4m3_nosub", 8, 240, 2**-6),
        ("int8", 8, 127, 1),
        ("int6", 6, 31, 1),
        ("int4", 4, 7, 1),
        ("uint8", 8, 255, 1),
        ("hif8", 8, 32768, 2**-22),
        ("mxint8", 8, 127 / 64, 2**-6),
    ],
)
def test_limits(name, bits, largest, smallest):
    format = ql.get_format(name)
    values = format.values()
    assert (format.name, format.bits, format.max, values[values > 0].min()) == (name, bits, largest, smallest)
    assert format.min == (0 if name == "uint8" else -largest)
    assert format.target == (16 if name == "hif8" else largest)
    assert (values.diff() > 0).all()


@pytest.mark.skipif(not GOLDEN_HIF8.exists(), reason="The table of HiFloat8's codes is not here.")
def test_hif8_codes_match_the_published_table():
    rows = list(csv.DictReader(GOLDEN_HIF8.read_text().splitlines()))
    assert len(rows) == 256
    values = ql.decode(torch.tensor([int(row["code"]) for row in rows], dtype=torch.uint8), "hif8")
    expected = torch.tensor([float(row["value"]) for row in rows])
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


def test_a_format_is_a_value():
    for format in map(ql.get_format, FORMAT_NAMES):
        assert {format} == {format, pickle.loads(pickle.dumps(format)), copy.deepcopy(format)}
    assert len({*map(ql.get_format, FORMAT_NAMES)}) == len(FORMAT_NAMES)
    assert ql.get_format("E4M3") is ql.get_format(ql.get_format("e4m3"))


def test_formats_that_share_a_name_keep_their_own_limits():
    formats = minifloat("mine", 2, 3, "unused"), minifloat("mine", 2, 3, "finite")
    assert [ql.fake_quantize(torch.tensor(9.0), format) for format in formats] == [3.75, 7.5]


@pytest.mark.parametrize(
    ("name", "hint"), [("e4m3f", "e4m3fn"), ("e5m3", "e5m2"), ("e0m7", "Unknown"), (None, "Unknown")]
)
def test_an_unknown_name_is_refused(name, hint):
    with pytest.raises(ValueError, match=hint):
        ql.get_format(name)
