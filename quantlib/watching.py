"""Watch a float model run: name its sites, and hand each one's input to a listener."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .batches import Feed, size_of, unpadded, unpadded_heads
from .folding import fold, is_channels_last, use_channels_last
from .interception import Attached, Frame, Handler, entered, reads_values, tensors_in
from .modules import close_fast_paths, light_copy
from .operations import Call, locate_taps
from .plan import Place
from .sampling import Patches

NEEDS_SCOPE = "it multiplies two activations, which takes scope=attention"
_POOLS = [getattr(nn, f"{kind}Pool{rank}d") for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg") for rank in "123"]
EXTRA_MODULES = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Softmax, *_POOLS)
_UNSUPPORTED = {"einsum", "tensordot", "bilinear", "mv", "addmv", "addbmm", "_grouped_mm", "grouped_mm_fallback"}
_UNSUPPORTED |= {f"{name}{cell}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")}
_UNSUPPORTED |= {"deform_conv2d", "conv_tbc"}


class Sighting(NamedTuple):
    """One call of a site."""

    pixels: Tensor  # the input as (positions, channels), without padding
    other: Tensor | None = None  # likewise, a product's second factor
    patches: Patches | None = None  # the rows that meet the weight matrix


@dataclass
class Found:
    layer: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    groups: int = 1
    reduction: int = 0
    macs: int = 0
    callers: dict[str, None] = field(default_factory=dict)
    obstacle: str | None = None  # why it cannot be quantized


def layer_name(place: Place, modules: dict[str, nn.Module]) -> str:
    if place.parameter is not None:
        name = f".{place.parameter}".removesuffix(".weight").removesuffix("_weight").removeprefix(".")
        start, stop = place.rows or (None, None)
        return name if start is None else f"{name}[{start}]" if place.is_stacked else f"{name}[{start}:{stop}]"
    caller = place.caller or ""
    is_whole_module = place.kind != "product" and place.ordinal == 0 and hasattr(modules[caller], "weight")
    return (
        caller if is_whole_module or place.kind == "activation" else f"{caller}.{place.kind}{place.ordinal}".lstrip(".")
    )


class Watcher(Handler):
    """Runs its own copy of the model, in evaluation mode."""

    def __init__(
        self, model: nn.Module, folds: dict[str, str], channels_last: bool, scope: Iterable[str],
        listener: Callable[[Place, str, Sighting], None],
    ) -> None:  # fmt: skip
        self.model = light_copy(model).eval()
        fold(self.model, folds)
        close_fast_paths(self.model)
        if channels_last:
            use_channels_last(self.model)
        self.modules = dict(self.model.named_modules())
        self.names: dict[int, str] = {}
        for name, module in self.modules.items():
            Attached(module, name, self)
            for own, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                # An object per name tells a head apart from the embedding that it is tied to.
                setattr(module, own, nn.Parameter(parameter.detach(), requires_grad=False))
                self.names[id(getattr(module, own))] = f"{name}.{own}".lstrip(".")
        self.channels_last, self.listener = channels_last, listener
        self.opens_attention, self.watches_extra = "attention" in scope, "extra" in scope
        self.found: dict[Place, Found] = {}
        self.read_elsewhere: set[str] = set()
        self.samples = 0
        self.mask: Tensor | None = None

    @torch.no_grad()
    def run(self, feed: Feed, batch: Any) -> None:
        self.mask = feed.mask_of(batch)
        with entered(None, self):
            feed.forward(self.model, batch)
        self.samples += size_of(batch)

    def parameter_name(self, tensor: Tensor) -> str | None:
        return self.names.get(id(tensor))

    def _note(self, frame: Frame, place: Place, macs: int, obstacle: str | None = None) -> Found:
        if (found := self.found.get(place)) is None:
            name, taken = layer_name(place, self.modules), {other.layer for other in self.found.values()}
            found = self.found[place] = Found(f"{name}[{len(taken)}]" if name in taken else name)
        if frame.name is None:
            obstacle = "it runs outside every module's forward"
        found.callers[frame.name or ""] = None
        found.macs, found.obstacle = found.macs + macs, found.obstacle or obstacle
        return found

    def _note_reads(self, values: Iterable[Any], result: Any = None) -> None:
        for tensor in tensors_in(*values):
            base = tensor if tensor._base is None else tensor._base
            if name := self.parameter_name(base):
                results = list(tensors_in(result))
                if not results or any(out is not base and out._base is not base for out in results):
                    self.read_elsewhere.add(name)

    def multiply(self, frame: Frame, place: Place, call: Call) -> Tensor:
        output = call.run(call.input, call.weight)
        weight = call.weight._base if call.weight._base is not None else call.weight
        values = [*tensors_in(*call.arguments.values())]
        self._note_reads(x for x in values if not place.parameter or (x is not weight and x._base is not weight))
        if not output.numel() or not call.input.numel():
            return output
        if call.kind == "product":
            self._product(frame, place, call, output)
            return output
        if call.kind == "linear":
            pixels = unpadded(call.input, self.mask, frame.time_first).contiguous()
            patches = Patches(pixels, len(pixels), lambda chosen: chosen[:, None])
            macs = len(pixels) * call.weight.numel()
        else:
            pixels = call.input.movedim(call.channel_axis, -1).flatten(0, -2).contiguous()
            count = output.numel() // output.shape[call.channel_axis]
            patches, macs = Patches(pixels, count, partial(locate_taps, call, output)), call.macs(output)
        found = self._note(frame, place, macs)
        if found.weight is None:
            found.weight, found.groups = call.weight.detach(), call.groups
            outputs, bias = output.shape[call.channel_axis], call.arguments.get("bias")
            found.reduction = call.weight.numel() // outputs
            found.bias = bias.detach() if bias is not None and bias.shape == (outputs,) else None
        elif found.groups != call.groups or not (place.parameter or found.weight.equal(call.weight)):
            found.obstacle = "its weight changes from call to call"
        if not found.obstacle and len(pixels):
            self.listener(place, found.layer, Sighting(pixels, None, patches))
        return output

    def _product(self, frame: Frame, place: Place, call: Call, output: Tensor) -> None:
        # An outer product, such as rotary embeddings' positions times frequencies, sums nothing.
        if frame.name is None or call.input.shape[-1] == 1:
            return
        found = self._note(frame, place, call.macs(output), None if self.opens_attention else NEEDS_SCOPE)
        found.reduction = max(found.reduction, call.input.shape[-1])
        if not found.obstacle:
            # Keys come transposed, so their tokens are on the last axis; values' are not.
            right = unpadded_heads(call.weight, self.mask, -2 if place.ordinal % 2 else -1)
            if len(left := unpadded_heads(call.input, self.mask, -2)) and len(right):
                self.listener(place, found.layer, Sighting(left, right))

    def other(self, frame: Frame, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if self.channels_last and name in ("view", "view_as", "as_strided") and is_channels_last(args[0]):
            raise RuntimeError("This view may pass for one batch size and fail for another.")
        if name in _UNSUPPORTED and frame.name is not None:
            result, macs = _count_macs(func, args, kwargs)
            self._note(frame, Place(name, caller=frame.name), macs, f"{name} is not supported")
        else:
            result = func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            query, key = [*args, *(kwargs[part] for part in ("query", "key") if part in kwargs)][:2]
            for back, x in ((2, query), (1, result)):
                place = Place("product", caller=frame.name, ordinal=frame.calls["product"] - back)
                self._note(frame, place, x.numel() * key.shape[-2], NEEDS_SCOPE)
        if reads_values(func, result):
            self._note_reads((*args, *kwargs.values()), result)
        return result

    def module(self, frame: Frame, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.watches_extra and isinstance(self.modules[frame.name or ""], EXTRA_MODULES):
            x, place = next(tensors_in(*args, *kwargs.values())), Place("activation", caller=frame.name)
            if x.ndim and len(rows := unpadded(x, self.mask if x.ndim == 3 else None)):
                self.listener(place, self._note(frame, place, 0).layer, Sighting(rows))
        return forward(*args, **kwargs)

    def sole_users(self) -> set[Place]:
        """The sites whose part of a parameter nothing else reads."""
        users = defaultdict(list)
        for place in self.found:
            if place.parameter and place.parameter not in self.read_elsewhere:
                users[place.parameter].append(place)

        def are_apart(a: Place, b: Place) -> bool:
            return bool(a.rows and b.rows and (a.rows[1] <= b.rows[0] or b.rows[1] <= a.rows[0]))

        return {
            p for places in users.values() if all(are_apart(*two) for two in combinations(places, 2)) for p in places
        }


def _count_macs(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, int]:
    from torch.utils.flop_counter import FlopCounterMode

    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    settings = [backend.enabled for backend in backends]
    try:
        for backend in backends:  # their fused recurrent layers hide the products
            backend.enabled = False
        with FlopCounterMode(display=False) as counter:
            result = func(*args, **kwargs)
    finally:
        for backend, setting in zip(backends, settings, strict=True):
            backend.enabled = setting
    if (flops := counter.get_total_flops()) or not isinstance(result, Tensor) or not isinstance(args[0], Tensor):
        return result, flops // 2
    # The counter does not know every operation.
    return result, result.numel() * (args[2][0].numel() if "deform" in func.__name__ else args[0].shape[-1])
