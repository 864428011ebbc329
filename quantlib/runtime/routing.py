"""Catch the sites that a model calls as functions, inside the modules that call them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from ..interception.dispatch import Frame, Handler, Watch, address_of_sum
from ..interception.modules import ancestors, holder, join_names
from ..interception.operations import Call
from ..interception.wrapping import wrap
from ..plan import Address
from .simulate import Simulation

Sums = Mapping[Address, Callable[[Tensor], Tensor]]  # what rounds each addition's result


class Router(Handler):
    def __init__(self, model: nn.Module, sites: list[Simulation], sums: Sums) -> None:
        self.sums = sums
        self.sites = {own.site.address: own for own in sites}
        self.opens_attention = any(address.kind == "product" for address in self.sites)
        holders = {address.parameter: holder(model, address.parameter) for address in self.sites if address.parameter}
        # A module's table of parameters follows `.to()` and `load_state_dict`, and does not keep the module alive.
        self._slots = {name: (module._parameters, own) for name, (module, own) in holders.items()}

    def parameter_name(self, tensor: Tensor) -> str | None:
        return next((name for name, (table, own) in self._slots.items() if table.get(own) is tensor), None)

    def multiply(self, frame: Frame, address: Address, call: Call) -> Tensor:
        site = self.sites.get(address)
        is_first_layer = call.kind != "product" and address.ordinal == 0 and frame.name is not None
        if site is None and (address.parameter or is_first_layer):
            parameter = address.parameter or join_names(frame.name or "", "weight")
            site = self.sites.get(Address(kind="unseen", parameter=parameter))
        return site.run_call(call) if site else call.run(call.input, call.weight)

    def other(self, frame: Frame, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        address = address_of_sum(frame, func, args, kwargs) if self.sums else None
        if address is None or address not in self.sums:
            return result
        rounded = self.sums[address](result)
        return result.copy_(rounded) if result is args[0] else rounded


def route(model: nn.Module, sites: Iterable[Simulation], sums: Sums | None = None) -> None:
    sums = sums or {}
    modules = dict(model.named_modules())
    by_caller = defaultdict[str, list[Simulation]](list, {address.caller or "": [] for address in sums})
    by_method = defaultdict(list)
    for own in sites:
        for caller in own.site.callers:
            by_caller[caller].append(own)
        if parameter := own.site.address.parameter:
            for name in ancestors(parameter):
                for method in _methods_naming(modules.get(name), parameter.rpartition(".")[2]):
                    by_method[name, method].append(own)
    has_nesting = any(modules[caller]._modules for caller in by_caller)
    for name, module in modules.items():
        if name in by_caller:
            wrap(module, Watch(name, Router(model, by_caller[name], sums)))
        elif has_nesting:
            wrap(module, Watch(name, None))
    for (name, method), used in by_method.items():
        wrap(modules[name], Watch(None, Router(model, used, {})), method)


def _methods_naming(module: nn.Module | None, attribute: str) -> Iterator[str]:
    """The module's other methods that may use a parameter, such as an `encode` that users call directly."""
    for name, function in _methods_of(type(module)).items():
        if attribute in _names_in(function.__code__):
            yield name


def _methods_of(kind: type) -> dict[str, FunctionType]:
    """Without torch's own, and without `forward`."""
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    functions = {name: value for name, value in members.items() if isinstance(value, FunctionType)}
    return {
        name: getattr(function, "__wrapped__", function)
        for name, function in functions.items()
        if not (name.startswith("_") or name == "forward" or function.__module__.startswith("torch.nn."))
    }


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
