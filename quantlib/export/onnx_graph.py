"""Changes to an exported graph that move no value, and let a runtime fuse its layers into integer kernels."""

from typing import Any

import numpy as np


def _constants(node: Any) -> list[Any]:
    """Its inputs after the first, with None for one that is absent or computed."""
    tensors = [value and value.const_value for value in node.inputs[1:]]
    return [None if tensor is None else tensor.numpy() for tensor in tensors]


def _decoder_before(node: Any) -> Any:
    """The DequantizeLinear of bytes with one scale that feeds `node`, if one does."""
    source = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
    if source is None or source.op_type != "DequantizeLinear" or len(source.inputs) < 3:
        return None
    return source if all(own is not None and own.size == 1 for own in _constants(source)) else None


def _bounds(node: Any) -> tuple[float, float] | None:
    limits = _constants(node)
    if node.op_type == "Clip" and len(limits) == 2 and all(limit is not None for limit in limits):
        return limits[0].item(), limits[1].item()
    return (0, np.inf) if node.op_type == "Relu" else None


def _replacement(node: Any) -> Any:
    """The earlier value that equals the node's output, if there is one."""
    if (decoder := _decoder_before(node)) is None:
        return None
    scale, zero_point = _constants(decoder)
    if bounds := _bounds(node):
        codes = np.iinfo(zero_point.dtype)
        low, high = (np.float32(code - zero_point.item()) * scale for code in (codes.min, codes.max))
        return node.inputs[0] if bounds[0] <= low and high <= bounds[1] else None
    if node.op_type != "QuantizeLinear" or len(node.inputs) < 3:
        return None
    own_scale, own_zero_point = _constants(node)
    is_same = own_scale == scale and own_zero_point == zero_point and own_zero_point.dtype == zero_point.dtype
    return decoder.inputs[0] if is_same else None


def _round_again(pool: Any, decoder: Any) -> None:
    """A max pool runs on integers only if its output is quantized as its input was."""
    import onnx_ir

    readers = list(pool.outputs[0].uses())
    encoder = onnx_ir.node("QuantizeLinear", [pool.outputs[0], *decoder.inputs[1:]])
    last = onnx_ir.node("DequantizeLinear", [encoder.outputs[0], *decoder.inputs[1:]])
    pool.append([encoder, last])
    for reader, position in readers:
        reader.replace_input_with(position, last.outputs[0])


def prepare_for_fusing(model: Any) -> None:
    """Drop a ReLU behind a rounding that has saturated already, and a second rounding to the same grid."""
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    for node in list(model.graph):
        if node.op_type == "MaxPool" and (decoder := _decoder_before(node)):
            _round_again(node, decoder)
        elif (value := _replacement(node)) is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(value)
    RemoveUnusedNodesPass()(model)
