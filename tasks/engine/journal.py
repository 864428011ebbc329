"""A model's outcomes, batch by batch, on the disk as they are made, so that a killed run resumes where it stopped."""

import base64
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..task import Outcome

_ARRAY = "array"


class Journal:
    """Each line holds one batch. Several runs may add to one file. With no `path`, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.batches: dict[int, list[Outcome]] = {}
        if path is None:
            return
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, zlib.error):  # a kill or a full disk tore it
                    self._read(line)

    def _read(self, line: bytes) -> None:
        number, outcomes = json.loads(line, object_hook=_decoded)
        self.batches[number] = outcomes

    def add(self, number: int, outcomes: list[Outcome]) -> None:
        line = json.dumps([number, outcomes], default=_encoded).encode()
        self._read(line)  # so that a resumed run scores the very same types
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(b"\n" + line)  # the line before may lack its end

    def outcomes(self, groups: list[list[int]]) -> list[Outcome]:
        """In the samples' order. `groups` are the positions of each batch's samples."""
        by_position: dict[int, Outcome] = {}
        for number, positions in enumerate(groups):
            by_position.update(zip(positions, self.batches[number], strict=True))
        return [by_position[position] for position in range(len(by_position))]


def _encoded(value: np.ndarray | np.generic) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    content = base64.b64encode(zlib.compress(value.tobytes(), level=1)).decode()
    return {_ARRAY: [value.dtype.str, value.shape, content]}


def _decoded(data: dict[str, Any]) -> Any:
    if _ARRAY not in data:
        return data
    dtype, shape, content = data[_ARRAY]
    return np.frombuffer(zlib.decompress(base64.b64decode(content)), dtype).reshape(shape)
