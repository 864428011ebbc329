"""Watch a float model run: find its sites, and hand each one's input to its observer."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

from ..interception.dispatch import Frame, Handler, Watch, base_of, entered, reads_values, suspended, tensors_in
from ..interception.folding import FoldFinder
from ..interception.modules import close_fast_paths, standard_kind
from ..interception.operations import SIGNATURES, Call, is_dense
from ..interception.precision import without_tf32
from ..interception.wrapping import replace_outermost, wrap
from ..plan import Address
from ..plan.sites import SOFTMAX_MASK
from . import counting
from .batches import Feed, check_count, size_of
from .moments import Moments
from .padding import Padding
from .parameters import ParameterUses
from .sampling import Patches, RowSampler
from .sites import layer_name
from .statistics import SiteObserver
from .taps import patches_of

NEEDS_SCOPE = "it multiplies two activations, which takes scope=attention"
CHANGING_WEIGHT = "its weight changes from call to call"
_POOLS = [getattr(nn, f"{kind}Pool{rank}d") for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg") for rank in "123"]
_EXTRA_MODULES = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Softmax, *_POOLS)


@dataclass(frozen=True, kw_only=True)
class Watching:
    """The options of `calibrate`."""

    feed: Feed
    scope: tuple[str, ...] = ()
    rows: int = 1024
    seed: int = 0
    fold: bool = True
    hessians: bool = False

    def __post_init__(self) -> None:
        check_count("rows", self.rows, least=0)
        check_count("seed", self.seed, least=0)


class Watcher(Handler):
    """Takes over a model of its own, and runs it unfolded, in evaluation mode."""

    def __init__(self, model: nn.Module, options: Watching, turns: Iterable[str] = ()) -> None:
        """`turns` are those of an earlier stage of the same model."""
        self.model, self.feed, self.modules = model.eval(), options.feed, dict(model.named_modules())
        close_fast_paths(model)
        convolutions = [own for own in model.modules() if isinstance(own, nn.Conv2d) and standard_kind(own)]
        for convolution in convolutions:
            convolution.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.allows_channels_last = bool(convolutions)
        self._has_convolutions = bool(convolutions)
        self.parameters, self.folding = ParameterUses(self.modules), FoldFinder(self.modules)
        for name, module in self.modules.items():
            wrap(module, Watch(name, weakref.proxy(self)))  # a cycle would keep the model's copy in memory
        self.opens_attention = not {"attention", "kv_cache"}.isdisjoint(options.scope)
        self._watches_extra = "extra" in options.scope
        self.sites: dict[Address, SiteObserver] = {}
        self.samples, self._batches = 0, 0
        self.turns = list(turns)  # the layers that the first batch reaches, in order
        self._options, self._last_moments = options, list[Moments]()
        self._padding, self._is_one_sample = Padding(None), False
        self._listener: Callable[[Address, Patches], None] | None = None

    def run(self, batch: Any) -> None:
        self._is_one_sample = size_of(batch) == 1
        self._feed(batch)
        self.samples, self._batches = self.samples + size_of(batch), self._batches + 1

    def replay(self, batch: Any, listener: Callable[[Address, Patches], None]) -> None:
        """Hand each layer's input rows to `listener`, and observe nothing."""
        self._listener = listener
        try:
            self._feed(batch)
        finally:
            self._listener = None

    def run_with(self, handler: Handler, batch: Any) -> Any:
        """Run the model under another handler."""
        for name, module in self.modules.items():
            replace_outermost(module, Watch(name, handler))
        try:
            with without_tf32(), entered(None, handler):
                return self.feed.run(self.model, batch)
        finally:
            for name, module in self.modules.items():
                replace_outermost(module, Watch(name, weakref.proxy(self)))

    @torch.no_grad()
    def _feed(self, batch: Any) -> None:
        self._padding = Padding(self.feed.mask_of(batch))
        with without_tf32(), entered(None, self):
            output = self.feed.run(self.model, batch)
        self.folding.note_survivors()
        del output

    def parameter_name(self, tensor: Tensor) -> str | None:
        return self.parameters.name_of(tensor)

    def derive(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        self._padding.follow(func, args, kwargs, result)

    def _site(self, frame: Frame, address: Address, macs: int, obstacle: str | None = None) -> SiteObserver:
        if (site := self.sites.get(address)) is None:
            name, taken = layer_name(address, self.modules), {other.layer for other in self.sites.values()}
            site = self.sites[address] = SiteObserver(layer=f"{name}[{len(taken)}]" if name in taken else name)
        if frame.name is None:
            obstacle = "it runs outside every module's forward"
        site.callers[frame.name or ""] = None
        site.macs, site.obstacle = site.macs + macs, site.obstacle or obstacle
        return site

    def _observe(self, site: SiteObserver, *factors: Tensor) -> bool:
        is_wanted = not (site.obstacle or self._listener) and all(map(len, factors))
        if is_wanted:
            site.add(list(factors), self._batches, self._is_one_sample)
        return is_wanted

    def multiply(self, frame: Frame, address: Address, call: Call) -> Tensor:
        output = call.run(call.input, call.weight)
        tensors = list(tensors_in(*call.arguments.values()))
        self.folding.note_use(tensors)
        self.parameters.note_reads(
            x for x in tensors if not address.parameter or base_of(x) is not base_of(call.weight)
        )
        if output.numel() and call.input.numel():
            (self._product if call.kind == "product" else self._layer)(frame, address, call, output)
        return output

    def _layer(self, frame: Frame, address: Address, call: Call, output: Tensor) -> None:
        if call.kind == "linear":
            patches = Patches.of_rows(self._padding.rows(call.input, frame.time_first))
        else:
            patches = patches_of(call, output)
        pixels = patches.pixels
        macs = len(pixels) * call.weight.numel() if call.kind == "linear" else call.macs(output)
        site = self._site(frame, address, macs)
        self._note_weight(site, address, call, outputs=output.shape[call.channel_axis])
        if self._listener and len(pixels):
            self._listener(address, patches)
        if not self._observe(site, pixels):
            return
        if self._options.rows:
            site.sampler = site.sampler or RowSampler(self._options.rows, (self._options.seed, self._turn(site.layer)))
            site.sample(patches, is_tokens=call.kind == "linear")
        # A mixture's experts are too many, and each sees few rows.
        if self._options.hessians and call.kind == "linear" and not address.is_stacked:
            shared = (own for own in self._last_moments if own.has_seen(call.input))
            site.moments = site.moments or next(shared, None) or Moments(pixels[None])
            site.moments.add(call.input, pixels[None])
            self._last_moments = [site.moments]

    def _turn(self, layer: str) -> int:
        """It seeds the layer's sample, and is the same whether the model runs whole or block by block."""
        if self._batches:
            return xxhash.xxh32_intdigest(layer.encode())
        if layer not in self.turns:
            self.turns.append(layer)
        return self.turns.index(layer)

    def _note_weight(self, site: SiteObserver, address: Address, call: Call, outputs: int) -> None:
        if site.weight is not None:
            if site.groups != call.groups or not (address.parameter or site.weight.equal(call.weight)):
                site.obstacle = CHANGING_WEIGHT
            return
        site.weight = call.weight.detach() if address.parameter else call.weight.detach().clone()
        site.groups, site.reduction = call.groups, call.weight.numel() // outputs
        bias = call.arguments.get("bias")
        site.bias = bias.detach() if bias is not None and bias.shape == (outputs,) else None
        if address.parameter:
            self.parameters.note_weight(address.parameter)

    def _product(self, frame: Frame, address: Address, call: Call, output: Tensor) -> None:
        # An outer product, such as rotary embeddings' positions times frequencies, sums nothing.
        if frame.name is None or call.input.shape[-1] == 1:
            return
        site = self._site(frame, address, call.macs(output), None if self.opens_attention else NEEDS_SCOPE)
        site.reduction = max(site.reduction, call.input.shape[-1])
        if not site.obstacle:
            # Keys come transposed, so their tokens are on the last axis; values' are not.
            right = self._padding.rows_of_heads(call.weight, -2 if address.ordinal % 2 else -1)
            self._observe(site, self._padding.rows_of_heads(call.input, -2), right)

    def other(self, frame: Frame, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, values = getattr(func, "__name__", ""), (*args, *kwargs.values())
        self.prepare_view(name, args)
        if name in counting.UNSUPPORTED and frame.name is not None:
            result, macs = counting.run_and_count(func, args, kwargs)
            self._site(frame, Address(kind=name, caller=frame.name), macs, f"{name} is not supported")
        else:
            result = func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            self._count_attention(frame, args, kwargs, result)
        elif func in SIGNATURES and not all(map(is_dense, tensors_in(*values))):
            self._site(frame, Address(kind="sparse", caller=frame.name), 0, "its input is sparse or nested")
        self.folding.note_use(values, is_read := reads_values(func, result))
        if is_read:
            self.parameters.note_reads(values, result)
        return result

    def prepare_view(self, name: str, args: Sequence[Any]) -> None:
        """A view of a channels-last tensor may fail, or pass for one batch size and fail for another."""
        if name not in ("view", "view_as", "stride", "as_strided") or not self._has_convolutions:
            return
        x = args[0]
        if is_dense(x) and x.ndim > 1 and x.is_floating_point() and not x.is_contiguous():
            has_channels_last = any(stride == 1 < size for stride, size in zip(x.stride()[:-1], x.shape, strict=False))
            if has_channels_last:
                self.allows_channels_last = False
                x.data = x.contiguous()

    def _count_attention(self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        arguments = dict(zip(("query", "key"), args, strict=False)) | kwargs
        for back, x in ((2, arguments["query"]), (1, result)):
            address = Address(kind="product", caller=frame.name, ordinal=frame.calls["product"] - back)
            self._site(frame, address, x.numel() * arguments["key"].shape[-2], NEEDS_SCOPE)

    def module(self, frame: Frame, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module = self.modules[frame.name or ""]
        with suspended():
            self._padding.start(args, kwargs)
            if self._watches_extra and isinstance(module, _EXTRA_MODULES):
                self._activation(frame, module, next(tensors_in(*args, *kwargs.values())))
        output = self.folding.run(frame.name or "", forward, args, kwargs)
        if module is self.model:
            self.folding.note_survivors()
        return output

    def _activation(self, frame: Frame, module: nn.Module, x: Tensor) -> None:
        if not x.ndim or not x.numel():
            return
        rows = self._padding.rows(x) if x.ndim == 3 else x.reshape(-1, x.shape[-1])
        if isinstance(module, nn.Softmax):
            rows = rows.masked_fill(rows <= SOFTMAX_MASK, 0)
        self._observe(self._site(frame, Address(kind="activation", caller=frame.name), 0), rows)
