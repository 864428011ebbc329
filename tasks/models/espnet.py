"""ESPNet (Mehta et al., ECCV 2018), as the worked example of a user's own architecture.

It is plain PyTorch and knows nothing of quantlib. Attribute names follow the keys of the authors' checkpoint.
"""

from collections import OrderedDict
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

_DILATIONS = (1, 2, 4, 8, 16)


def _named(*parts: dict[str, nn.Module]) -> nn.Sequential:
    return nn.Sequential(OrderedDict(item for part in parts for item in part.items()))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1) -> dict[str, nn.Module]:
    return {"conv": nn.Conv2d(inputs, outputs, size, stride, size // 2 * dilation, dilation, bias=False)}


def _norm_act(channels: int) -> dict[str, nn.Module]:
    return {"bn": nn.BatchNorm2d(channels, eps=1e-3), "act": nn.PReLU(channels)}


def _upsample(channels: int) -> nn.Module:
    return nn.ConvTranspose2d(channels, channels, 2, stride=2, bias=False)


class _Pyramid(nn.Module):
    """Reduce the channels, then read them at five dilations."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        width = outputs // len(_DILATIONS)
        self.c1 = _named(_conv(inputs, width, size, stride))
        for dilation in _DILATIONS:
            channels = outputs - 4 * width if dilation == 1 else width
            self.add_module(f"d{dilation}", _named(_conv(width, channels, 3, dilation=dilation)))

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.c1(x)
        plain, *dilated = (getattr(self, f"d{dilation}")(reduced) for dilation in _DILATIONS)
        return torch.cat([plain, *accumulate(dilated)], 1)


class _DownsamplingBlock(_Pyramid):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, size=3, stride=2)
        self.bn, self.act = _norm_act(outputs).values()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(super().forward(x)))


class _Block(_Pyramid):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, size=1, stride=1)
        self.bn = _named(_norm_act(outputs))
        self.is_residual = inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return self.bn(x + y if self.is_residual else y)


class _Encoder(nn.Module):
    def __init__(self, classes: int, level2_blocks: int, level3_blocks: int) -> None:
        super().__init__()
        self.level1 = _named(_conv(3, 16, 3, stride=2), _norm_act(16))
        self.b1 = _named(_norm_act(16 + 3))
        self.level2_0 = _DownsamplingBlock(16 + 3, 64)
        self.level2 = nn.Sequential(*(_Block(64, 64) for _ in range(level2_blocks)))
        self.b2 = _named(_norm_act(128 + 3))
        self.level3_0 = _DownsamplingBlock(128 + 3, 128)
        self.level3 = nn.Sequential(*(_Block(128, 128) for _ in range(level3_blocks)))
        self.b3 = _named(_norm_act(256))
        self.classifier = _named(_conv(256, classes, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features at a half and a quarter of the image's size, and class scores at an eighth."""
        half_image = functional.avg_pool2d(image, 3, stride=2, padding=1)
        quarter_image = functional.avg_pool2d(half_image, 3, stride=2, padding=1)
        half = self.level1(image)
        x = self.level2_0(self.b1(torch.cat([half, half_image], 1)))
        quarter = self.b2(torch.cat([self.level2(x), x, quarter_image], 1))
        x = self.level3_0(quarter)
        return half, quarter, self.classifier(self.b3(torch.cat([x, self.level3(x)], 1)))


class ESPNet(nn.Module):
    """Logits at the size of the input, whose sides are multiples of 8."""

    def __init__(self, classes: int = 20, level2_blocks: int = 2, level3_blocks: int = 8) -> None:
        super().__init__()
        self.encoder = _Encoder(classes, level2_blocks, level3_blocks)
        self.br = nn.BatchNorm2d(classes, eps=1e-3)
        self.up_l3 = nn.Sequential(_upsample(classes))
        self.level3_C = _named(_conv(128 + 3, classes, 1))
        self.combine_l2_l3 = nn.Sequential(_named(_norm_act(2 * classes)), _Block(2 * classes, classes))
        self.up_l2 = nn.Sequential(_upsample(classes), _named(_norm_act(classes)))
        self.conv = _named(_conv(classes + 16, classes, 3), _norm_act(classes))
        self.classifier = _upsample(classes)

    def forward(self, image: Tensor) -> Tensor:
        half, quarter, eighth = self.encoder(image)
        x = self.up_l3(self.br(eighth))
        x = self.up_l2(self.combine_l2_l3(torch.cat([self.level3_C(quarter), x], 1)))
        return self.classifier(self.conv(torch.cat([x, half], 1)))
