"""Table 1: each format's limits, read off its codes."""

import math

import pandas as pd

from quantlib.formats import get_format

_ROWS = [
    ("E5M2", "IEEE 754 and NIA", "e5m2_ieee"),
    ("E5M2", "the paper", "e5m2"),
    ("E4M3", "IEEE 754", "e4m3_ieee"),
    ("E4M3", "NIA", "e4m3fn"),
    ("E4M3", "the paper", "e4m3"),
    ("E3M4", "the paper", "e3m4"),
    ("E2M5", "the paper", "e2m5"),
    ("HiFloat8", "Huawei", "hif8"),
    ("INT8", "symmetric", "int8"),
]


def format_table() -> pd.DataFrame:
    rows = []
    for layout, reading, name in _ROWS:
        format = get_format(name)
        used = [value for value in format.code_values if value is not None]
        is_minifloat = not (format.is_integer or format.taper)
        rows.append(
            {
                "layout": layout,
                "reading": reading,
                "format": name,
                "max": format.max,
                "smallest_normal": format.min_step * 2**format.mantissa_bits if is_minifloat else None,
                "smallest_positive": min(value for value in format.finite_values if value > 0),
                "finite_values": len(format.finite_values),
                "inf_codes": sum(map(math.isinf, used)),
                "nan_codes": sum(map(math.isnan, used)),
                "unused_codes": len(format.code_values) - len(used),
            }
        )
    return pd.DataFrame(rows)
