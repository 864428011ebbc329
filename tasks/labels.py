"""Line a data set's classes up with a model's outputs."""

import re
from collections.abc import Sequence


def _plain(name: object) -> str:
    return re.sub(r"[\W_]+", " ", str(name).lower()).strip()


def are_placeholders(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(label )?\d+", _plain(name)) for name in names)


def by_name(classes: Sequence[str], outputs: Sequence[str]) -> list[int] | None:
    """The output with each class's name, or else with its number, if every class has one."""
    for names in (list(map(_plain, outputs)), list(map(str, range(len(outputs))))):
        wanted = [
            _plain(re.sub(r"^0*(\d+)(\.0*)?$", r"\1", str(name))) if "-" not in str(name)[:1] else name
            for name in classes
        ]
        if all(names.count(name) == 1 for name in wanted):
            return [names.index(name) for name in wanted]
    return None


def mismatch(classes: Sequence[str], outputs: Sequence[str]) -> ValueError:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

    strangers = [name for name in classes if by_name([name], outputs) is None] or classes
    return ValueError(
        f"The data's classes ({listed(strangers)}) do not match the model's {len(outputs)} outputs ({listed(outputs)}). "
        "Name the outputs in order with model.labels=[...]."
    )


def output_names(own: Sequence[str], given: Sequence[str] | None) -> list[str]:
    if given and len(given) != len(own):
        raise ValueError(f"model.labels has {len(given)} names, but the model has {len(own)} outputs.")
    return [str(name) for name in given or own]
