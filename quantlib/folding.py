"""Fold each BatchNorm into the convolution that alone feeds it, as found by watching one batch."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .interception import Attached, Frame, Handler, entered, reads_values, tensors_in
from .modules import light_copy, set_parameter
from .operations import Call, from_matrix, standard_kind, to_matrix
from .plan import Place
from .rounding import widened


def _is_norm(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks:  # they would go with it
        return False
    return all(isinstance(getattr(module, name, None), Tensor) for name in ("running_mean", "running_var"))


def _affine(norm: Any) -> tuple[Tensor, Tensor]:
    gain = (widened(norm.running_var) + getattr(norm, "eps", 1e-5)).rsqrt()
    if getattr(norm, "weight", None) is not None:
        gain = gain * norm.weight
    offset = -norm.running_mean * gain
    return gain, offset if getattr(norm, "bias", None) is None else offset + norm.bias


def _remainder(norm: nn.Module) -> nn.Module:
    """What a norm does after normalising, such as timm's activation."""
    return (nn.Sequential(OrderedDict(norm.named_children())) if norm._modules else nn.Identity()).eval()


class _Probe(Handler):
    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.convolutions = {
            name for name, module in self.modules.items() if standard_kind(module) not in (None, "linear")
        }
        self.norms = {name for name, module in self.modules.items() if _is_norm(module)}
        # Who reads each convolution's output or parameters; None stands for anything but a norm.
        self.readers: dict[str, set[str | None]] = defaultdict(set)
        self.feeders: dict[str, set[str | None]] = defaultdict(set)
        self.outputs: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self.parameters = {id(own): name for name in self.convolutions for own in self.modules[name].parameters()}
        self.is_paused = False

    def parameter_name(self, tensor: Tensor) -> None:
        return None

    def _source(self, tensor: Tensor) -> str | None:
        reference, name = self.outputs.get(id(tensor), (None, None))
        return name if reference and reference() is tensor else None

    def _note_reads(self, *values: Any) -> None:
        for tensor in () if self.is_paused else tensors_in(*values):
            if (name := self._source(tensor) or self.parameters.get(id(tensor))) is not None:
                self.readers[name].add(None)

    def note_survivors(self) -> None:
        """An output that outlives the pass has been returned or stored."""
        self._note_reads([reference() for reference, _ in self.outputs.values()])

    def multiply(self, frame: Frame, place: Place, call: Call) -> Tensor:
        self._note_reads(*call.arguments.values())
        return call.run(call.input, call.weight)

    def other(self, frame: Frame, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if reads_values(func, result):
            self._note_reads(*args, *kwargs.values())
        return result

    def module(self, frame: Frame, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, inputs = frame.name or "", list(tensors_in(*args, *kwargs.values()))
        if self.is_paused or not (name in self.convolutions or name in self.norms):
            result = forward(*args, **kwargs)
            if name == "":
                self.note_survivors()
            return result
        source = self._source(args[0]) if name in self.norms and len(args) == 1 and not kwargs else None
        if source is None:
            self._note_reads(inputs)
        self.is_paused = True
        try:
            expected = None if source is None else self._folded_output(name, source, args[0])
            result = forward(*args, **kwargs)
            if name in self.convolutions:
                self.outputs[id(result)] = weakref.ref(result), name
            else:
                self.feeders[name].add(source if _agrees(expected, result) else None)
                if source is not None:
                    self.readers[source].add(name)
            return result
        finally:
            self.is_paused = False

    def _folded_output(self, norm: str, convolution: str, x: Tensor) -> Tensor | None:
        rank = self.modules[convolution].weight.ndim
        if x.ndim != rank:
            return None
        try:
            gain, offset = (part.view(-1, *[1] * (rank - 2)) for part in _affine(self.modules[norm]))
            return _remainder(self.modules[norm])(torch.addcmul(offset, x[:2], gain).to(x.dtype))
        except (RuntimeError, TypeError):  # its children are not simply what comes next
            return None


def _agrees(expected: Tensor | None, result: Any) -> bool:
    if expected is None or not isinstance(result, Tensor) or expected.shape != result[:2].shape:
        return False
    tolerance = max(1e-4, 8 * torch.finfo(result.dtype).eps)
    return not result.numel() or bool((expected - result[:2]).abs().max() <= tolerance * expected.abs().max())


def find_folds(model: nn.Module, run: Callable[[nn.Module], Any]) -> dict[str, str]:
    """Each convolution's BatchNorm, where they pair one to one and folding keeps the output."""
    if not any(map(_is_norm, model.modules())):
        return {}
    model = light_copy(model).eval()
    probe = _Probe(model)
    for name, module in probe.modules.items():
        Attached(module, name, probe)
    with entered(None, probe):
        result = run(model)
    probe.note_survivors()
    del result
    pairs = {name: next(iter(norms)) for name, norms in probe.readers.items() if len(norms) == 1}
    return {name: norm for name, norm in pairs.items() if norm is not None and probe.feeders[norm] == {name}}


@torch.no_grad()
def fold(model: nn.Module, folds: Mapping[str, str]) -> None:
    """In place, but without writing to any existing parameter."""
    remainders = {}
    for convolution_name, norm_name in folds.items():
        convolution: Any = model.get_submodule(convolution_name)
        norm, kind = model.get_submodule(norm_name), standard_kind(convolution) or ""
        gain, offset = _affine(norm)
        matrix = to_matrix(convolution.weight, kind, convolution.groups) * gain.view(convolution.groups, -1, 1)
        set_parameter(convolution, "weight", from_matrix(matrix, kind, convolution.weight.shape).contiguous())
        set_parameter(convolution, "bias", offset if convolution.bias is None else offset + convolution.bias * gain)
        remainders[id(norm)] = _remainder(norm)
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = remainders.get(id(child), child)


def use_channels_last(model: nn.Module) -> None:
    """Activations follow the weights' layout. Convolutions are much faster in this one."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and standard_kind(module):
            set_parameter(module, "weight", module.weight.to(memory_format=torch.channels_last))


def is_channels_last(x: Any) -> bool:
    is_image = isinstance(x, Tensor) and x.ndim == 4
    return is_image and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
