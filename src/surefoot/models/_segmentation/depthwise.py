"""Depthwise convolution layers that run on Surefoot's kernel on a GPU."""

import sys

from torch import Tensor, nn

from surefoot.ops._depthwise import depthwise_conv


class DepthwiseConv(nn.Conv2d):
    """Square and without bias. Each input channel may feed several outputs."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return super().forward(x)
        if (copies := self.out_channels // self.in_channels) > 1:
            x = x.permute(0, 2, 3, 1)[..., None].expand(-1, -1, -1, -1, copies).flatten(3).permute(0, 3, 1, 2)
        return depthwise_conv(x, self.weight, self.stride[0], int(self.padding[0]), self.dilation[0])


class SamePaddedDepthwiseConv(DepthwiseConv):
    """With TensorFlow's padding, which depends on the input's size."""

    def forward(self, x: Tensor) -> Tensor:
        from timm.layers import pad_same

        return super().forward(pad_same(x, self.kernel_size, self.stride, self.dilation))


def use_own_depthwise_kernel(model: nn.Module) -> None:
    """Change the class of each depthwise layer, which keeps its tensors and their names."""
    replacements: dict[type, type] = {nn.Conv2d: DepthwiseConv}
    if timm_layers := sys.modules.get("timm.layers"):
        replacements[timm_layers.Conv2dSame] = SamePaddedDepthwiseConv
    for layer in model.modules():
        depthwise = (
            isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels != 1 and layer.bias is None
        )
        if depthwise and type(layer) in replacements and _is_square(layer):
            layer.__class__ = replacements[type(layer)]


def _is_square(layer: nn.Module) -> bool:
    pairs = (getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation"))
    return layer.padding_mode == "zeros" and all(len(set(pair)) == 1 for pair in pairs)
