"""The hex files, read back as an RTL bench would and recomputed with NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest

from quantlib.mac.__main__ import main

STEMS = ("a", "b", "bias", "accumulator", "output")


def write(folder, *arguments):
    main(["vectors", *arguments[:2], str(folder), *arguments[2:]])
    return [read_hex(folder / f"{stem}.hex") for stem in STEMS]


def read_hex(path):
    lines = [words for line in path.read_text().splitlines() if (words := line.partition("//")[0].split())]
    assert all(re.fullmatch("[0-9a-f]+", word) and len(word) == len(lines[0][0]) for line in lines for word in line)
    return np.array([[int(word, 16) for word in line] for line in lines], f"u{len(lines[0][0]) // 2}")


def test_integer_vectors(tmp_path):
    a, b, bias, accumulator, output = write(tmp_path, "uint8", "int8", "--scale", "0.5", "--saturate")
    sums = (a.astype(np.int64) * b.view(np.int8)).sum(1, keepdims=True)
    biased = sums + bias.view(np.int32)
    assert np.array_equal(accumulator.view(np.int32), sums)
    assert np.array_equal(output.view(np.float32), biased.clip(-(2**31), 2**31 - 1).astype(np.float32) / 2)
    assert biased.min() < -(2**31) < 2**31 < biased.max()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float_vectors_hold_special_values_and_follow_the_order(tmp_path):
    options = "--order", "sequential", "--width", "8", "--length", "8", "--out-format", "e4m3fn"
    a, b, bias, accumulator, output = write(tmp_path, "bf16", "e5m2_ieee", *options)
    products = a.view(ml_dtypes.bfloat16).astype(np.float32) * b.view(ml_dtypes.float8_e5m2).astype(np.float32)
    sums = products.cumsum(1)[:, -1:]
    assert np.array_equal(accumulator.view(np.float32), sums, equal_nan=True)
    expected = (sums + bias.view(np.float32)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    assert np.array_equal(output.view(expected.dtype).astype(float), expected.astype(float), equal_nan=True)
    assert np.isnan(sums).any()
    assert np.isinf(sums).any()
    assert (sums != products[:, ::-1].cumsum(1)[:, -1:])[np.isfinite(sums)].any()


def test_the_seed_decides_the_random_vectors(tmp_path):
    first, again, other = (write(tmp_path, "hif8", "e2m5", "--out-format", "int8", "--seed", seed) for seed in "112")
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first[0], other[0])
    assert len({len(words) for words in first}) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["int8", "e4m3"], "INT by FP"),
        (["int8", "int8", "--length", "0"], "length must be"),
        (["int8", "int8", "--scale", "0"], "positive and finite"),
    ],
)
def test_bad_arguments_write_nothing(arguments, cause, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        write(tmp_path, *arguments)
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
