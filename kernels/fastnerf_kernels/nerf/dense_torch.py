"""A dense layer that is quick on CPUs."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN compiles a product for each new shape, so rows are padded to one of a few counts.
ROWS = 64


def dense_relu(
    x: Tensor,  # [N, in]
    weight: Tensor,  # [in, out]
    bias: Tensor,  # [out]
) -> Tensor:  # [N, out]
    if (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and torch.backends.mkldnn.enabled
        and _onednn_takes(x.dtype)
    ):
        return _OneDnn.apply(x, weight, bias)
    return torch.addmm(bias, x, weight).relu()


def pad_rows(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % ROWS))


@cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _product(x: Tensor, y: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, y.T, bias, then, [], "")


class _OneDnn(torch.autograd.Function):
    """Fuses the bias and ReLU. In fp32 it also doubles the speed of `addmm` (MKL) on an AMD EPYC."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = _product(x, weight, bias, "relu")
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight, y = ctx.saved_tensors
        d_y = torch.ops.aten.threshold_backward(d_y, y, 0)
        if torch.is_grad_enabled():  # for a second derivative, which oneDNN's products lack
            return d_y @ weight.T, x.T @ d_y, d_y.sum(dim=0)
        d_x = _product(d_y, weight.T) if ctx.needs_input_grad[0] else None
        d_weight = _product(x.T, d_y) if x.dtype == torch.float32 else x.T @ d_y
        return d_x, d_weight, d_y.sum(dim=0)
