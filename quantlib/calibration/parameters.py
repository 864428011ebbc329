"""Which parameters a running model reads other than as a site's weight, and which it writes to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from ..interception.dispatch import base_of, tensors_in
from ..interception.modules import join_names
from ..plan import Address


def _stamp(parameter: Tensor) -> tuple[int, str]:
    """A write through `.data` leaves the version as it is, but hardly the norm."""
    norm = torch.linalg.vector_norm(parameter.detach()) if parameter.is_floating_point() else 0
    return parameter._version, repr(float(norm))


class ParameterUses:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._parameters: dict[str, Tensor] = {}
        for name, module in modules.items():
            for own, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                # An object per name tells a head apart from the embedding that it is tied to.
                setattr(module, own, nn.Parameter(parameter.detach(), requires_grad=False))
                self._parameters[join_names(name, own)] = getattr(module, own)
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._read_elsewhere: set[str] = set()
        self._at_start = {name: _stamp(x) for name, x in self._parameters.items() if x.ndim > 1}
        self._at_first_use: dict[str, tuple[int, str]] = {}

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def note_weight(self, name: str) -> None:
        if name not in self._at_first_use:
            self._at_first_use[name] = _stamp(self._parameters[name])

    def note_reads(self, values: Iterable[Any], result: Any = None) -> None:
        """Taking a view is no read yet."""
        for base in map(base_of, tensors_in(*values)):
            if name := self.name_of(base):
                results = list(tensors_in(result))
                if not results or any(base_of(output) is not base for output in results):
                    self._read_elsewhere.add(name)

    def written_before_use(self) -> set[str]:
        """As RWKV rescales some weights on its first pass."""
        return {name for name, stamp in self._at_first_use.items() if stamp != self._at_start.get(name, stamp)}

    def written_after_use(self) -> set[str]:
        return {name for name, stamp in self._at_first_use.items() if stamp != _stamp(self._parameters[name])}

    def sole_users(self, addresses: Iterable[Address]) -> set[Address]:
        """The sites whose part of a parameter nothing else reads or writes."""
        users, shared = defaultdict(list), self._read_elsewhere | self.written_before_use()
        for address in addresses:
            if address.parameter and address.parameter not in shared:
                users[address.parameter].append(address)
        apart = [own for own in users.values() if all(_are_apart(a, b) for a, b in combinations(own, 2))]
        return {address for own in apart for address in own}


def _are_apart(a: Address, b: Address) -> bool:
    return bool(a.rows and b.rows and (a.rows[1] <= b.rows[0] or b.rows[1] <= a.rows[0]))
