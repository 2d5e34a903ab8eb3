"""The networks of the model benchmark, written plainly so that it needs no model library."""

from torch import Tensor, nn


def _conv_norm(
    before: int, after: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(after)]


def _head(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)]


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce, self.reduce_norm = _conv_norm(before, width, 1)
        self.mix, self.mix_norm = _conv_norm(width, width, 3, stride)
        self.expand, self.expand_norm = _conv_norm(width, 4 * width, 1)
        keeps = (before, stride) == (4 * width, 1)
        self.skip = (
            nn.Identity() if keeps else nn.Sequential(*_conv_norm(before, 4 * width, 1, stride))
        )
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.reduce_norm(self.reduce(x)))
        y = self.relu(self.mix_norm(self.mix(y)))
        y = self.expand_norm(self.expand(y))
        y += self.skip(x)
        return self.relu(y)


def resnet50() -> nn.Module:
    layers, before = [*_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(before, width, 2 if block == 0 and width > 64 else 1))
            before = 4 * width
    return nn.Sequential(*layers, *_head(before))


def mobilenet() -> nn.Module:
    """Depthwise-separable convolutions, with the first MobileNet's widths."""
    layers, before = [*_conv_norm(3, 32, 3, 2), nn.ReLU(inplace=True)], 32
    for after in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if 64 < after != before else 1
        layers += [*_conv_norm(before, before, 3, stride, before), nn.ReLU(inplace=True)]
        layers += [*_conv_norm(before, after, 1), nn.ReLU(inplace=True)]
        before = after
    return nn.Sequential(*layers, *_head(before))
