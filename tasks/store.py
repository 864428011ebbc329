"""The result store: one JSON file per result, named by a digest of everything that decides it."""

import glob
import json
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantlib.files import write_text
from quantlib.recipes import several

from . import digests

VERSION = 1
BINS_PER_OCTAVE, OCTAVES = 2, 20  # of the histograms in a result
Result = dict[str, Any]
_REQUIRED = {"experiment", "id", "model", "format", "data", "recipe", "protocol", "versions", "scores", "resampled"}


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_text(encoding="utf-8"))
        version = result["quantlib_result"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a result.") from error
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {VERSION}.")
    if lacking := _REQUIRED - result.keys():
        raise ValueError(f"{path} is damaged: it has no {min(lacking)}.")
    return result


def slug(*parts: object) -> str:
    return "-".join(re.sub(r"[^\w.]+", "_", str(part)).strip("._")[-40:] for part in parts)


class Store:
    def __init__(self, output: str | Path) -> None:
        self.folder = Path(output).expanduser()
        self._unreadable: set[Path] = set()

    def path(self, name: str) -> Path:
        return self.folder / "runs" / f"{name}.json"

    def plan_path(self, name: str) -> Path:
        return self.folder / "plans" / f"{name}.json"

    def progress_path(self, filename: str) -> Path:
        """For work that no result holds yet."""
        return self.folder / "progress" / filename

    def _read(self, path: Path) -> Result | None:
        """A record that cannot be read costs only itself."""
        try:
            return read_result(path)
        except FileNotFoundError:
            return None
        except (ValueError, OSError) as error:
            if path not in self._unreadable:
                print(f"warning: {error} It is left out.", file=sys.stderr)
            self._unreadable.add(path)
            return None

    def get(self, name: str) -> Result | None:
        with suppress(OSError):  # a read-only store still serves
            os.utime(self.path(name), ns=(time.time_ns(),) * 2)  # finer than the clock that stamps files
        return self._read(self.path(name))

    def is_whole(self, name: str) -> bool:
        """Whether the result is here, with the very plan that it measured."""
        result = self._read(self.path(name))
        return result is not None and self.has_plan_files(result.get("plan_files", {}))

    def has_plan_files(self, files: Mapping[str, str]) -> bool:
        paths = {self.folder / "plans" / filename: digest for filename, digest in files.items()}
        return all(path.is_file() and digests.of_files([path]) == digest for path, digest in paths.items())

    def put(self, name: str, result: Result) -> None:
        result = {"quantlib_result": VERSION, "id": name, **result}
        write_text(self.path(name), json.dumps(result, ensure_ascii=False))

    def put_plan(self, name: str, save: Callable[[Path], None]) -> dict[str, str]:
        """Returns the digest of each of its files. A different plan in its place, perhaps a user's edit, is kept."""
        path = self.plan_path(name)
        before = path.read_bytes() if path.exists() else None
        save(path)
        if before is not None and before != path.read_bytes():
            (kept := path.with_name(f"{name}.replaced-{time.time_ns()}.json")).write_bytes(before)
            print(f"The plan that was in {path.name} is now {kept}.", file=sys.stderr)
        filenames = path.name, *several(json.loads(path.read_bytes()).get("tensors", ()))
        return {filename: digests.of_files([path.with_name(filename)]) for filename in filenames}

    def named(self, prefix: str = "") -> list[Result]:
        """The results whose names start with `prefix`, the most recently used last."""
        paths = (self.folder / "runs").glob(f"{glob.escape(prefix) or '[!.]'}*.json")
        in_order = sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path.name))
        return [result for result in map(self._read, in_order) if result]

    def everything(self) -> list[Result]:
        """The most recently used last. Of results that differ only in the code that made them, just that one."""
        latest: dict[str, Result] = {}
        for result in self.named():
            latest.pop(result["experiment"], None)
            latest[result["experiment"]] = result
        return list(latest.values())
