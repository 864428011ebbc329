"""Read the format that torch.save wrote before version 1.6, in which many published weights are.

torch itself opens it only by trusting the file. Here no name in the file is ever imported: tensors and dicts are
rebuilt by the functions below, and every other object is discarded.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_TYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


class Discarded:
    """Takes the place of an object in a file, so that neither its class nor its contents are used."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Reader(pickle.Unpickler):
    def __init__(self, file: BufferedReader, room: int = 0) -> None:
        """`room` is the most bytes that its tensors may take."""
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self._room = room

    def find_class(self, module: str, name: str) -> Any:
        """Nothing that it returns outlives the file, which may set attributes on it."""
        if module.startswith("torch") and name.removesuffix("Storage") in _TYPES:
            return getattr(torch, _TYPES[name.removesuffix("Storage")])
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: Tensor.as_strided(storage, size, stride, offset)
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        return type(name, (OrderedDict if name == "OrderedDict" else Discarded,), {})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return type("Module", (Discarded,), {})
        _, dtype, key, _, count, view = reference
        if key not in self.storages:
            self._room -= max(count, 0) * dtype.itemsize
            if self._room < 0:
                raise EOFError("it is shorter than its tensors")
            self.storages[key] = torch.empty(count, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError("it holds a view of a storage")
        return self.storages[key]


def read(path: Path) -> Any:
    """The file is five pickles, and then each storage's length and bytes."""
    with path.open("rb") as file:
        if _Reader(file).load() != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("torch.save did not write it")
        _Reader(file).load()  # the format's version
        if not _Reader(file).load()["little_endian"]:
            raise pickle.UnpicklingError("it is big-endian")
        stored = (reader := _Reader(file, path.stat().st_size)).load()
        if set(keys := _Reader(file).load()) != reader.storages.keys():
            raise pickle.UnpicklingError("some of its tensors have no data")
        for storage in (reader.storages[key] for key in keys):
            count = int.from_bytes(file.read(8), "little")
            if count != len(storage) or file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
                raise EOFError("it is shorter than its tensors")
    return stored
