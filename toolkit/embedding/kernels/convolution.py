"""A convolution fused with its batch norm, skip connection and ReLU, and its input gradient."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from toolkit.embedding.kernels.winograd import Winograd


class FusedConv:
    """One oneDNN or cuDNN call, or Winograd's algorithm where that is faster."""

    def __init__(
        self, conv: nn.Conv2d, norm: Any, device: torch.device, dtype: torch.dtype, *, relu: bool
    ) -> None:
        folded: Any = fuse_conv_bn_eval(conv, norm)
        self.weight = folded.weight.to(device, dtype, memory_format=torch.channels_last)
        self.bias, self.relu = folded.bias.to(device, dtype), relu
        self.stride, self.padding = conv.stride, conv.padding
        self.dilation, self.groups = conv.dilation, conv.groups
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        eligible = geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and dtype == torch.float32
        faster = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
        self.winograd = Winograd(self.weight, self.bias) if eligible and faster else None

    def __call__(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """The convolution of `x`, plus `skip`, which may be overwritten."""
        if self.winograd:
            return self.winograd(x, skip).relu_() if self.relu else self.winograd(x, skip)
        return self._cudnn(x, skip) if x.is_cuda else self._onednn(x, skip)

    def _onednn(self, x: Tensor, skip: Tensor | None) -> Any:
        ops, geometry = torch.ops.mkldnn, (self.padding, self.stride, self.dilation, self.groups)
        if not self.weight.is_mkldnn:  # the best layout depends on the input: warm up on one thread
            self.weight = ops._reorder_convolution_weight(self.weight, *geometry, list(x.shape))
        conv = self.weight, self.bias, *geometry
        if skip is None:
            return ops._convolution_pointwise(x, *conv, "relu" if self.relu else "none", [], "")
        return ops._convolution_pointwise_.binary(skip, x, *conv, "add", 1.0, "relu", [], "")

    def _cudnn(self, x: Tensor, skip: Tensor | None) -> Tensor:
        conv: Any = self.bias, self.stride, self.padding, self.dilation, self.groups
        if skip is not None:
            return torch.cudnn_convolution_add_relu(x, self.weight, skip, 1.0, *conv)
        if self.relu:
            return torch.cudnn_convolution_relu(x, self.weight, *conv)
        return functional.conv2d(x, self.weight, *conv)


class ConvBackward:
    """From the gradient of a convolution's output to that of its input."""

    def __init__(self, conv: FusedConv) -> None:
        self.conv, self.weight = conv, conv.weight
        self.packed: Tensor | None = None
        self.winograd = Winograd(self._flipped()) if conv.winograd else None

    def _flipped(self) -> Tensor:
        flipped: Tensor = self.weight.transpose(0, 1).flip(2, 3)
        return flipped.contiguous(memory_format=torch.channels_last)

    def __call__(self, gradient: Tensor, like: Tensor, plus: Tensor | None = None) -> Any:
        """`like` has the input's size. `plus` is added, and may be overwritten."""
        ops, conv = torch.ops.mkldnn, self.conv
        if self.winograd:
            return self.winograd(gradient, plus)
        if conv.stride == (1, 1) and conv.groups == 1:
            geometry = conv.padding, conv.stride, conv.dilation, 1
            if self.packed is None:
                self.packed = ops._reorder_convolution_weight(
                    self._flipped(), *geometry, list(gradient.shape)
                )
            call = gradient, self.packed, None, *geometry
            if plus is None:
                return ops._convolution_pointwise(*call, "none", [], "")
            return ops._convolution_pointwise_.binary(plus, *call, "add", 1.0, None, [], "")
        output_padding = [
            (side - 1) % step for side, step in zip(like.shape[2:], conv.stride, strict=True)
        ]
        strided = conv.padding, output_padding, conv.stride, conv.dilation, conv.groups
        if self.packed is None:
            self.packed = ops._reorder_convolution_transpose_weight(
                self.weight, *strided, list(gradient.shape)
            )
        result = ops._convolution_transpose_pointwise(
            gradient, self.packed, None, *strided, "none", [], ""
        )
        return result if plus is None else result.add_(plus)
