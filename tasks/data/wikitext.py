"""WikiText-2, raw. Each split is one sample, which the task cuts into windows."""

from collections.abc import Sequence
from io import StringIO

from omegaconf import DictConfig

from .folders import find
from .hub import from_hub
from .splits import Sample, Splits
from .textfile import read_file

_FILES = {"validation": "wiki.valid.raw", "test": "wiki.test.raw"}


def read(cfg: DictConfig, root: str | None, calibration: Sequence[Sample] = ()) -> Splits:
    calibration = calibration or [Sample(_text(root, "validation"))]
    return Splits("wikitext-2", list(calibration), [Sample(_text(root, "test"), "next token")])


def with_blank_lines(text: str) -> str:
    """As the hub's rows come out when two line ends join them."""
    return "\n\n".join(line if line.strip() else "" for line in StringIO(text))


def _text(root: str | None, split: str) -> str:
    if root:
        return read_file(find(root, "wikitext-2", _FILES[split])).text
    table = from_hub("Salesforce/wikitext", "wikitext-2-raw-v1", split=split)
    # The hub empties the blank lines, which in the original files hold a space.
    return "".join(line or " \n" for line in table["text"])
