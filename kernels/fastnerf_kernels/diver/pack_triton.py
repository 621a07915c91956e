"""Packing the decoder in one launch, and unpacking its gradient in another. A program owns one column."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.diver import decoder_triton as mlp
from fastnerf_kernels.diver.decoder_torch import SHAPES
from fastnerf_kernels.diver.pack_torch import Layers

FIRST, DENSITY, FEATURE, VIEW, COLOUR, SECOND = map(tl.constexpr, range(len(Layers._fields)))


@triton.jit
def _copy(
    layer_ptr: tl.tensor, packed_ptr: tl.tensor, mask: tl.tensor, unit: tl.tensor, BACK: tl.constexpr
) -> None:
    source, target = (packed_ptr, layer_ptr) if BACK else (layer_ptr, packed_ptr)
    tl.store(target, unit * tl.load(source, mask), mask)


@triton.jit
def _copy_column(
    weights: tl.tuple,
    biases: tl.tuple,
    packed_ptr: tl.tensor,
    unit: tl.tensor,
    W: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """All that is not folded, in either direction."""
    column, i = tl.program_id(0), tl.arange(0, W)
    own = packed_ptr + column
    _copy(weights[FIRST] + column * mlp.FEATURES + i, own + (mlp.FIRST + i) * W, i < mlp.FEATURES, unit, BACK)
    _copy(weights[VIEW] + column * (W + mlp.CODE) + W + i, own + (mlp.VIEW + i) * W, i < mlp.CODE, 1, BACK)
    _copy(weights[COLOUR] + i * W + column, own + (mlp.HEADS + i) * W, i < 3, 1, BACK)
    _copy(weights[DENSITY] + column, own + (mlp.HEADS + 3) * W, None, 1, BACK)
    _copy(biases[FIRST] + column, own + mlp.FIRST_BIAS * W, None, 1, BACK)
    _copy(biases[COLOUR] + column, own + mlp.HEAD_BIAS * W, column < 3, 1, BACK)
    _copy(biases[DENSITY], own + mlp.HEAD_BIAS * W, column == 3, 1, BACK)
    if W == mlp.NARROW:
        _copy(weights[SECOND] + column * W + i, own + (mlp.MIX + W + i) * W, None, 1, BACK)
        _copy(biases[SECOND] + column, own + mlp.SECOND_BIAS * W, None, 1, BACK)


@triton.jit
def pack_kernel(
    weights: tl.tuple, biases: tl.tuple, packed_ptr: tl.tensor, unit: tl.tensor, W: tl.constexpr
) -> None:
    _copy_column(weights, biases, packed_ptr, unit, W, False)
    column, i = tl.program_id(0), tl.arange(0, W)
    own = packed_ptr + column
    mix = tl.load(weights[VIEW] + column * (W + mlp.CODE) + i)
    folded = tl.sum(mix[:, None] * tl.load(weights[FEATURE] + mlp.block(0, W, W)), axis=0)
    tl.store(own + (mlp.MIX + i) * W, folded)
    bias = tl.sum(mix * tl.load(biases[FEATURE] + i)) + tl.load(biases[VIEW] + column)
    tl.store(own + (mlp.VIEW + i) * W, tl.where(i == mlp.CODE, bias, 0.0), (i >= mlp.CODE) & (i < 32))
    tl.store(own + mlp.HEAD_BIAS * W, 0.0, column > 3)
    if W != mlp.NARROW:
        tl.store(own + mlp.SECOND_BIAS * W, 0.0)


@triton.jit
def unpack_kernel(
    weights: tl.tuple,
    biases: tl.tuple,
    d_weights: tl.tuple,
    d_biases: tl.tuple,
    d_packed_ptr: tl.tensor,
    unit: tl.tensor,
    W: tl.constexpr,
) -> None:
    _copy_column(d_weights, d_biases, d_packed_ptr, unit, W, True)
    column, i = tl.program_id(0), tl.arange(0, W)
    d_bias_ptr = d_packed_ptr + (mlp.VIEW + mlp.CODE) * W
    d_bias, d_folded = tl.load(d_bias_ptr + column), tl.load(d_packed_ptr + (mlp.MIX + i) * W + column)
    d_mix = tl.sum(tl.load(weights[FEATURE] + mlp.block(0, W, W)) * d_folded[None, :], axis=1)
    tl.store(d_weights[VIEW] + column * (W + mlp.CODE) + i, d_mix + d_bias * tl.load(biases[FEATURE] + i))
    tl.store(d_biases[VIEW] + column, d_bias)
    readers = tl.load(weights[VIEW] + i * (W + mlp.CODE) + column)  # of this output of the feature layer
    d_feature = tl.sum(tl.load(d_packed_ptr + mlp.block(mlp.MIX, W, W)) * readers[None, :], axis=1)
    tl.store(d_weights[FEATURE] + column * W + i, d_feature)
    tl.store(d_biases[FEATURE] + column, tl.sum(readers * tl.load(d_bias_ptr + i)))


class _Pack(torch.autograd.Function):
    """Takes each layer's weights and then its biases."""

    @staticmethod
    def forward(ctx: Any, unit: float, *layers: Tensor) -> Tensor:
        width = len(layers[0])
        packed = layers[0].new_empty(next(shape for shape in SHAPES if shape[1] == width))
        pack_kernel[(width,)](
            layers[::2], layers[1::2], packed, unit, W=width, num_warps=1, enable_fp_fusion=True
        )
        ctx.save_for_backward(*layers)
        ctx.unit = unit
        return packed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_packed: Tensor) -> tuple[Tensor | None, ...]:
        layers, width = ctx.saved_tensors, d_packed.shape[1]
        d_layers = tuple(map(torch.empty_like, layers))
        tensors = layers[::2], layers[1::2], d_layers[::2], d_layers[1::2], d_packed.contiguous()
        unpack_kernel[(width,)](*tensors, ctx.unit, W=width, num_warps=1, enable_fp_fusion=True)
        return None, *d_layers


def pack(weights: Layers, biases: Layers, unit: float) -> Tensor:
    return _Pack.apply(
        float(unit), *(x.contiguous() for pair in zip(weights, biases) for x in pair if x is not None)
    )
