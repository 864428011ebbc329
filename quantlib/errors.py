"""The error for a name that is not among the valid ones."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(kind: str, name: object, choices: Iterable[str]) -> ValueError:
    """Name the nearest choices, or the first few when none is near."""
    choices = list(choices)
    if nearest := get_close_matches(str(name).lower(), choices, n=3, cutoff=0.5):
        return ValueError(f"Unknown {kind} {name!r}. Did you mean {', '.join(nearest)}?")
    listed = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    return ValueError(f"Unknown {kind} {name!r}. Choose from {listed}.")
