"""WikiText-2, raw. Each split is one sample, which the task cuts into windows."""

from omegaconf import DictConfig

from .splits import Sample, Splits, find, from_hub
from .textfile import read_text


def read(cfg: DictConfig, root: str | None) -> Splits:
    if root is None:
        tables = (from_hub("Salesforce/wikitext", "wikitext-2-raw-v1", split=split) for split in ("validation", "test"))
        # The hub empties the blank lines, which in the original files hold a space.
        valid, test = ("".join(line or " \n" for line in table["text"]) for table in tables)
    else:
        valid, test = (read_text(find(root, "wikitext-2", f"wiki.{split}.raw")) for split in ("valid", "test"))
    return Splits("wikitext-2", [Sample(valid)], [Sample(test, "next token")])
