"""Line a data set's classes up with a model's outputs."""

import re
from collections.abc import Sequence


def plain_name(name: object) -> str:
    """Without letter case and separators, and a whole number as just its digits."""
    text = str(name).strip().lower()
    return str(int(float(text))) if re.fullmatch(r"-?\d+(\.0*)?", text) else re.sub(r"[\s_/-]", "", text)


def are_placeholders(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(label)?\d*", plain_name(name)) for name in names)


def by_name(classes: Sequence[str], outputs: Sequence[str]) -> list[int] | None:
    """The output with each class's name, or else with its number, if every class has one."""
    wanted = list(map(plain_name, classes))
    for names in (list(map(plain_name, outputs)), list(map(str, range(len(outputs))))):
        if all(names.count(name) == 1 for name in wanted):
            return [names.index(name) for name in wanted]
    return None


def mismatch(classes: Sequence[str], outputs: Sequence[str]) -> ValueError:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

    strangers = [name for name in classes if by_name([name], outputs) is None] or classes
    return ValueError(
        f"The data's classes ({listed(strangers)}) are not among the {len(outputs)} outputs ({listed(outputs)}). "
        "Name the outputs in order with model.labels=[...]."
    )


def output_names(own: Sequence[str], given: Sequence[str] | None) -> list[str]:
    if given and len(given) != len(own):
        raise ValueError(f"model.labels has {len(given)} names, but the model has {len(own)} outputs.")
    return [str(name) for name in given or own]
