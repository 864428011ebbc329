"""The fast simulation against the unit, on trained layers and the inputs that really reach them."""

import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from transformers import AutoModel, AutoTokenizer

import quantlib as ql

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET_LAYERS = ["conv1", "layer2.0.downsample.0", "layer3.1.conv1", "fc"]
DISTILBERT_LAYERS = ["transformer.layer.0.attention.q_lin", "transformer.layer.4.ffn.lin2"]
SENTENCES = ["The plot wanders, but the ending repays every minute.", "A dull film that even its cast seems to regret."]
ROUNDOFF = 2.0**-24


def from_hub(load, *args, **options):
    try:
        return load(*args, **options)
    except OSError as error:
        if isinstance(error, LocalEntryNotFoundError) or isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip("The Hugging Face hub cannot be reached.")
        raise


def record(model, names, *args, **kwargs):
    seen = {}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, inputs, name=name: seen.update({name: (layer.requires_grad_(False), inputs[0].clone())})
        )
    with torch.no_grad():
        model.eval()(*args, **kwargs)
    return seen


@pytest.fixture(scope="module")
def layers():
    resnet = from_hub(timm.create_model, "resnet18.a1_in1k", pretrained=True)
    config = timm.data.resolve_model_data_config(resnet) | {"input_size": (3, 64, 64)}
    transform = timm.data.create_transform(**config)
    photos = torch.stack([transform(Image.fromarray(x)) for x in (skimage.data.astronaut(), skimage.data.chelsea())])
    tokens = from_hub(AutoTokenizer.from_pretrained, DISTILBERT)(SENTENCES, padding=True, return_tensors="pt")
    distilbert = from_hub(AutoModel.from_pretrained, DISTILBERT)
    return record(resnet, RESNET_LAYERS, photos) | record(distilbert, DISTILBERT_LAYERS, **tokens)


def rows(layer, x):
    """The input of each dot product: tokens, or convolution patches."""
    if isinstance(layer, torch.nn.Linear):
        return x
    return F.unfold(x.float(), layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT.to(x.dtype)


def gamma(roundings):
    """The relative error that this many FP32 roundings can add up to."""
    return roundings * ROUNDOFF / (1 - roundings * ROUNDOFF)


@pytest.mark.parametrize("formats", [("int8", "int8"), ("e3m4", "e4m3"), ("e5m2", "e2m5"), ("hif8", "hif8")])
@pytest.mark.parametrize("name", RESNET_LAYERS + DISTILBERT_LAYERS)
def test_simulation_agrees_within_accumulation_error(layers, name, formats):
    (layer, x), (x_format, w_format) = layers[name], map(ql.get_format, formats)
    weight = layer.weight
    x_scale = x.abs().max() / x_format.target
    w_scales = weight.flatten(1).abs().amax(1).clamp_min(1e-12) / w_format.target
    w_scale = w_scales.view(-1, *[1] * (weight.ndim - 1))
    scales = x_scale * w_scales
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias
    bias_steps = (bias / scales).round() if x_format.is_integer else bias / scales

    x_codes, w_codes = rows(layer, ql.encode(x, x_format, x_scale)), ql.encode(weight, w_format, w_scale).flatten(1)
    replayed = ql.mac.matmul(x_codes, w_codes.T, *formats, bias=bias_steps, a_scale=x_scale, b_scale=w_scales)

    def run(x, weight, bias):
        parameters = {"weight": weight} | ({} if layer.bias is None else {"bias": bias})
        y = torch.func.functional_call(layer, parameters, (x,))
        return y if isinstance(layer, torch.nn.Linear) else y.flatten(2).mT

    simulated = ql.fake_quantize(x, x_format, x_scale), ql.fake_quantize(weight, w_format, w_scale), bias
    magnitude = run(*(operand.double().abs() for operand in simulated))
    bias_error = scales / 2 * (x_format.is_integer and layer.bias is not None)
    length = w_codes.shape[1]
    # A term meets 4 adders in the tree, 1 between the lanes and 1 per cycle; an integer sum is exact.
    adders = 0 if x_format.is_integer else 5 + ql.mac.Unit().cycles(ql.mac.multiplier_for(*formats), length)
    # Six more: the simulation scales each operand; the unit divides the bias, adds it (or converts to FP32),
    # multiplies the scales together, and applies them.
    roundings = adders + 6

    # Summed in float64, the simulation's operands leave only the unit's own error.
    error = (replayed - run(*(operand.double() for operand in simulated))).abs()
    assert (error <= gamma(roundings) * magnitude + bias_error).all()
    # In float32, torch may sum in any order.
    bound = gamma(roundings + length + 1) * magnitude + bias_error
    assert ((replayed - run(*simulated)).abs() <= bound).all()
    # Even the looser bound tells a quantized layer from the float one.
    assert ((replayed - run(x, weight, bias)).abs() > bound).float().mean() > 0.5
