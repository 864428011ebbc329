"""Failures that a table tells apart, and the parts of one-line messages."""

from collections.abc import Sequence


class Unavailable(ValueError):
    """A checkpoint, data set or optional package cannot be had. A table keeps the row, with this as its reason."""

    def __init__(self, message: str, remedy: str = "") -> None:
        """`remedy` says plainly what is missing and how to supply it. Rows that share one are listed together."""
        super().__init__(message)
        self.remedy = remedy or message


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def missing_extra(feature: str, extra: str) -> Unavailable:
    command = f"pip install 'quantlib-fp8[{extra}]'"
    return Unavailable(f"{feature} needs an extra: {command}", f"An extra is missing: {command}")


def listed(names: Sequence[str], shown: int = 4) -> str:
    first = ", ".join(names[:shown])
    return f"{first} and {len(names) - shown:,} more" if len(names) > shown else first
