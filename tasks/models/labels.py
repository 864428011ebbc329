"""Line a data set's classes up with a model's outputs, and refuse where that would be a guess."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import listed

_SHOWN = 12


class LabelMap(NamedTuple):
    outputs: dict[str, int]  # by class name
    rule: str  # completes "Classes are matched to outputs ..."

    def __str__(self) -> str:
        pairs = [f"{name}={output}" for name, output in self.outputs.items()]
        return f"Classes are matched to outputs {self.rule}: {listed(pairs, _SHOWN)}."


def plain_name(name: object) -> str:
    """Without letter case and separators, and a whole number as just its digits."""
    text = str(name).strip().lower()
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return str(int(text.partition(".")[0]))
    return re.sub(r"[\s_/-]", "", text)


def are_placeholders(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(label)?\d*", plain_name(name)) for name in names)


def output_names(own: Sequence[str], given: Any) -> list[str]:
    """`given` is `model.labels`, which replaces the model's own names if it is a list."""
    if not given or isinstance(given, str):
        return list(own)
    if len(given) != len(own):
        raise ValueError(f"model.labels has {len(given)} names, but the model has {len(own)} outputs.")
    return [str(name) for name in given]


def by_name(classes: Sequence[str], names: Sequence[str]) -> LabelMap | None:
    """None unless each class has exactly one output of its name."""
    outputs: dict[str, list[int]] = {}
    for output, name in enumerate(names):
        outputs.setdefault(plain_name(name), []).append(output)
    found = {name: outputs.get(plain_name(name), []) for name in classes}
    if any(len(own) != 1 for own in found.values()):
        return None
    return LabelMap({name: own[0] for name, own in found.items()}, "by name")


def match_labels(classes: Sequence[str], names: Sequence[str], given: Any) -> LabelMap:
    """By name, or by number if the numbers show that they count from 0."""
    if given == "sorted":
        return _in_sorted_order(classes, classes, len(names))
    if given == "numbers":
        return _by_number(classes, len(names))
    if found := by_name(classes, names):
        return found
    numbers = _numbers(classes)
    has_own_numbers = any(plain_name(name).isdecimal() for name in names)
    if not numbers or has_own_numbers or max(numbers) >= len(names):
        raise mismatch(classes, names)
    if 0 not in numbers:
        raise ValueError(
            f"The data's classes ({listed(classes)}) have no 0, so they may count the {len(names)} outputs from 0 or "
            "from 1. Set model.labels=numbers if class 1 is output 1, or name the outputs with model.labels=[...]."
        )
    return _by_number(classes, len(names))


def match_folders(classes: Sequence[str], trained: Sequence[str], names: Sequence[str], given: Any) -> LabelMap:
    """Like `match_labels`, for a model that may have been trained on folders in sorted order, as ImageFolder has it.

    `trained` are the class folders of the training images, where those are at hand.
    """
    known, count = sorted({*classes, *trained}), len(names)
    if given == "sorted":
        return _in_sorted_order(classes, known, count)
    if given or by_name(classes, names) or not are_placeholders(names):
        return match_labels(classes, names, given)
    numbers = _numbers(known)
    if len(known) == count and numbers == sorted(numbers):
        return _in_sorted_order(classes, known, count)
    if not numbers:
        raise mismatch(classes, names)
    # Sorted as text, 10 comes before 2, unless every name has as many digits as the largest.
    digits = {len(name) for name in known}
    sorts_as_numbers = len(digits) == 1 and 10 ** min(digits) >= count
    if sorts_as_numbers and len(known) < count:
        return match_labels(classes, names, given)
    if len(known) == count:
        way_out = "Set model.labels=sorted if it was trained with ImageFolder, which puts 10 before 2,"
    else:
        way_out = "Name the outputs in order with model.labels=[...],"
    raise ValueError(
        f"The model does not name its {count} outputs, and the folders ({listed(known)}) fit them in more than one "
        f"way. {way_out} or set model.labels=numbers if folder 2 is output 2."
    )


def mismatch(classes: Sequence[str], names: Sequence[str]) -> ValueError:
    known = set(map(plain_name, names))
    strangers = [name for name in classes if plain_name(name) not in known] or classes
    outputs = f"{len(names)} outputs ({listed(names)})" if any(names) else f"{len(names)} outputs, which have no names"
    return ValueError(
        f"The data's classes ({listed(strangers)}) are not among the {outputs}. "
        "Name the outputs in order with model.labels=[...]."
    )


def _numbers(classes: Sequence[str]) -> list[int]:
    """Empty unless every class is a whole number."""
    names = [plain_name(name) for name in classes]
    return [int(name) for name in names] if all(name.isdecimal() for name in names) else []


def _by_number(classes: Sequence[str], count: int) -> LabelMap:
    numbers = _numbers(classes)
    if not numbers or max(numbers) >= count:
        raise ValueError(f"model.labels=numbers needs classes from 0 to {count - 1}, not {listed(classes)}.")
    return LabelMap(dict(zip(classes, numbers, strict=True)), "by number")


def _in_sorted_order(classes: Sequence[str], known: Sequence[str], count: int) -> LabelMap:
    if len(known) != count:
        raise ValueError(
            f"model.labels=sorted needs a class for each of the {count} outputs, but the data has {len(known)}. "
            "Name the outputs in order with model.labels=[...]."
        )
    outputs = {name: output for output, name in enumerate(known)}
    return LabelMap({name: outputs[name] for name in classes}, "in sorted order")
