"""The result store: one JSON file per result, named by a digest of everything that decides it."""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantlib.files import write_text

VERSION = 1
BINS_PER_OCTAVE, OCTAVES = 2, 20  # of the histograms in a result
Result = dict[str, Any]


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_text(encoding="utf-8"))
        version = result["quantlib_result"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a result. Delete it to compute it again.") from error
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {VERSION}.")
    return result


def slug(*parts: object) -> str:
    return "-".join(re.sub(r"[^\w.]+", "_", str(part)).strip("._")[-40:] for part in parts)


class Store:
    def __init__(self, output: str | Path) -> None:
        self.folder = Path(output).expanduser()

    def path(self, name: str) -> Path:
        return self.folder / "runs" / f"{name}.json"

    def plan_path(self, name: str) -> Path:
        return self.folder / "plans" / f"{name}.json"

    def get(self, name: str) -> Result | None:
        if not self.path(name).exists():
            return None
        with suppress(OSError):  # a read-only store still serves
            os.utime(self.path(name), ns=(time.time_ns(),) * 2)  # finer than the clock that stamps files
        return read_result(self.path(name))

    def put(self, name: str, result: Result) -> Result:
        result = {"quantlib_result": VERSION, "id": name, **result}
        write_text(self.path(name), text := json.dumps(result, ensure_ascii=False))
        return json.loads(text)

    def everything(self) -> list[Result]:
        """The most recently used last. Of results that differ only in the code that made them, just that one."""
        paths = sorted((self.folder / "runs").glob("[!.]*.json"), key=lambda path: (path.stat().st_mtime_ns, path.name))
        latest: dict[str, Result] = {}
        for result in map(read_result, paths):
            latest.pop(result["experiment"], None)
            latest[result["experiment"]] = result
        return list(latest.values())
