"""From a field's tensors to the stream that the kernels read, and back for gradients: three launches each.

The tensors are joined into one vector, where the feature layer is folded. A table then places each number.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.interpreting_triton import INTERPRETED
from fastnerf_kernels.nerf import layout
from fastnerf_kernels.nerf.field_torch import FEATURE, VIEW, VIEW_WIDTH, WIDTH, Field

BLOCK = tl.constexpr(65536 if INTERPRETED else 1024)  # the interpreter's time goes by programs


class Packed(NamedTuple):
    matrices: Tensor  # [rows, WIDTH] fp16
    biases: Tensor  # [LAYERS, WIDTH] fp32
    joined: Tensor


@triton.jit
def pack_kernel(
    joined_ptr: tl.tensor,
    sources_ptr: tl.tensor,  # for each place in the stream, one in `joined`, or -1
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    matrices: tl.tensor,  # sizes
    biases: tl.tensor,
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(sources_ptr + place, place < matrices + biases, other=-1)
    value = tl.load(joined_ptr + source, source >= 0, other=0.0)
    tl.store(matrices_ptr + place, value, place < matrices)
    tl.store(biases_ptr + (place - matrices), value, (place >= matrices) & (place < matrices + biases))


@triton.jit
def unpack_kernel(
    partial_ptr: tl.tensor,  # [SPLITS, size] shares of the stream's gradient
    sources_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    d_joined_ptr: tl.tensor,
    size: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(sources_ptr + place, place < size, other=-1)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partial_ptr + split * size + place, source >= 0, other=0.0)
    tl.store(d_joined_ptr + source, total * tl.load(factor_ptr), source >= 0)


def pack(field: Field) -> Packed:
    """Without gradients."""
    device, layers = field.weights[0].device, [list(layer) for layer in zip(*field.detach()[:2])]
    if len(layers) > FEATURE:
        layers[VIEW].insert(1, _zeros(device))
    joined = torch.cat([tensor.reshape(-1) for layer in layers for tensor in layer])
    if len(layers) > FEATURE:
        feature, of_feature, folded = _fold_operands(joined, field)
        folded.addmm_(feature, of_feature)
    sources = _sources(tuple(x.shape for x in field.weights), device)
    matrices = joined.new_empty(len(sources) - layout.LAYERS, WIDTH, dtype=torch.float16)
    biases = joined.new_empty(layout.LAYERS, WIDTH)
    pack_kernel[(triton.cdiv(sources.numel(), BLOCK.value),)](
        joined, sources, matrices, biases, matrices.numel(), biases.numel(), enable_fp_fusion=True
    )
    return Packed(matrices, biases, joined)


def unpack(
    field: Field,
    packed: Packed,
    partial: Tensor,  # [splits, rows, WIDTH] summed
    factor: Tensor,  # [1] that sum is multiplied by
) -> list[Tensor]:
    """The gradients of the field's weights and then of its biases."""
    sources = _sources(tuple(x.shape for x in field.weights), partial.device)
    d_joined = torch.empty_like(packed.joined)
    unpack_kernel[(triton.cdiv(sources.numel(), BLOCK.value),)](
        partial, sources, factor, d_joined, sources.numel(), SPLITS=len(partial), enable_fp_fusion=True
    )
    if len(field.weights) > FEATURE:
        feature, of_feature, _ = _fold_operands(packed.joined, field)
        d_feature, d_of_feature, d_folded = _fold_operands(d_joined, field)
        torch.mm(d_folded, of_feature.T, out=d_feature)
        torch.mm(feature.T, d_folded, out=d_of_feature)
    weights, biases, _ = _split(d_joined, [x.shape for x in field.weights])
    return weights + biases


def _split(joined: Tensor, shapes: list[torch.Size]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Weights, biases, and each layer's rows whole. The folded matrix lies between VIEW's weight and bias."""
    heights = [rows + 1 + WIDTH * (i == VIEW and len(shapes) > FEATURE) for i, (rows, _) in enumerate(shapes)]
    sizes = [height * shape[1] for height, shape in zip(heights, shapes)]
    layers = [x.view(height, -1) for x, height in zip(joined.split(sizes), heights)]
    return [x[: shape[0]] for x, shape in zip(layers, shapes)], [x[-1] for x in layers], layers


def _fold_operands(joined: Tensor, field: Field) -> tuple[Tensor, Tensor, Tensor]:
    """FEATURE with its bias as a last row, the rows of VIEW that take it, and where their product goes."""
    layers = _split(joined, [x.shape for x in field.weights])[2]
    return layers[FEATURE], layers[VIEW][:WIDTH], layers[VIEW][-WIDTH - 1 :]


@cache
def _zeros(device: torch.device) -> Tensor:
    return torch.zeros(WIDTH, VIEW_WIDTH, device=device)


@cache
def _sources(shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    size = sum((rows + 1) * columns for rows, columns in shapes) + WIDTH * VIEW_WIDTH * (
        len(shapes) > FEATURE
    )
    weights, biases, layers = _split(torch.arange(1, size + 1, dtype=torch.int32), list(shapes))
    if len(shapes) > FEATURE:
        weights[VIEW] = torch.cat([layers[VIEW][-WIDTH - 1 : -1], weights[VIEW][WIDTH:]])
    return (layout.stream(Field(tuple(weights), tuple(biases))) - 1).to(device)
