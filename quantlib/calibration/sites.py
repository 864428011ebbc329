"""Name a model's sites, find them without data, and tell a language model's head."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from ..interception.modules import STANDARD_KINDS, ancestors, is_gpt2_linear, join_names, standard_kind
from ..plan import Address, Site
from ..plan.matrices import to_matrix
from .statistics import SiteStatistics

_WITHOUT_SITES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RNNBase, nn.utils.parametrize.ParametrizationList)


def layer_name(address: Address, modules: Mapping[str, nn.Module]) -> str:
    if address.parameter is not None:
        name = f".{address.parameter}".removesuffix(".weight").removesuffix("_weight").removeprefix(".")
        if address.rows is None:
            return name
        start, stop = address.rows
        return f"{name}[{start}]" if address.is_stacked else f"{name}[{start}:{stop}]"
    caller = address.caller or ""
    is_whole_module = address.kind != "product" and address.ordinal == 0 and hasattr(modules[caller], "weight")
    if is_whole_module or address.kind == "activation":
        return caller
    return join_names(caller, f"{address.kind}{address.ordinal}")


def _weights_of(name: str, module: nn.Module) -> Iterator[tuple[Address, Tensor]]:
    """Each matrix that the module is known to multiply by, or else each parameter that might be one."""
    parameters = module.named_parameters(recurse=False)
    weights: dict[str, Tensor] = {own: x for own, x in parameters if x.ndim == 2 or (x.ndim > 2 and "weight" in own)}
    kind = standard_kind(module) or "unseen"
    if isinstance(module, nn.MultiheadAttention):
        kind, weights = "linear", weights | {"out_proj.weight": module.out_proj.weight}
    elif is_gpt2_linear(module):
        kind = "linear"
    elif isinstance(module, tuple(STANDARD_KINDS)):
        weights = {"weight": module.weight}  # type: ignore[dict-item]
    for own, parameter in weights.items():
        parts: Sequence[tuple[int, int] | None] = [None]
        if own == "in_proj_weight" and kind == "linear":
            width = parameter.shape[1]
            parts = [(start, start + width) for start in range(0, 3 * width, width)]
        for rows in parts:
            address = Address(kind=kind, parameter=join_names(name, own), rows=rows, transposed=is_gpt2_linear(module))
            yield address, address.weight_in(parameter.detach())


def sites_by_type(model: nn.Module) -> Iterator[SiteStatistics]:
    modules = dict(model.named_modules())
    projections = {id(module.out_proj) for module in modules.values() if isinstance(module, nn.MultiheadAttention)}
    for name, module in modules.items():
        if id(module) in projections or isinstance(module, _WITHOUT_SITES):
            continue
        for address, weight in _weights_of(name, module):
            is_known = address.kind != "unseen"
            groups = getattr(module, "groups", 1) if is_known else 1
            reduction = to_matrix(weight, address.kind, groups).shape[2]
            site = Site(
                layer=layer_name(address, modules),
                address=address,
                # Any module above an unseen parameter may be the one that uses it.
                callers=(name,) if is_known else tuple(dict.fromkeys([name, *ancestors(name)])),
                owns_weight=is_known,
                macs=0.0,
                reduction=reduction,
                groups=groups,
                outputs=weight.numel() // reduction,
            )
            yield SiteStatistics(site=site, weight=weight)


def language_heads(model: nn.Module, sites: Sequence[Site]) -> tuple[str, ...]:
    """The layers that score each token of the vocabulary: those that the model names, or else a last one that fits."""
    declared = {id(head) for module in model.modules() if (head := declared_head(module)) is not None}
    names = {name for name, module in model.named_modules() if id(module) in declared}
    linear = [site for site in sites if site.address.kind == "linear"]
    if heads := tuple(site.layer for site in linear if site.layer in names):
        return heads
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    return tuple(site.layer for site in linear[-1:] if sizes and site.outputs == max(sizes))


def declared_head(module: nn.Module) -> nn.Module | None:
    """As transformers' models have it."""
    if not hasattr(type(module), "get_output_embeddings"):
        return None
    try:
        return module.get_output_embeddings()  # type: ignore[operator]
    except (NotImplementedError, AttributeError):
        return None
