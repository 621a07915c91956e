"""Penalties on where rays stop. Only the weights get a gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.nerf.encoding_triton import length_of, load_vector


@triton.jit(do_not_specialize=["length"])
def penalty_kernel(
    weights_ptr: tl.tensor,
    t_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    strengths_ptr: tl.tensor,
    d_total_ptr: tl.tensor,  # None in the forward pass
    out_ptr: tl.tensor,  # each ray's share of the total, or else the weights' gradient
    near: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns a ray. Distortion is quadratic and nearness linear, so their slopes give both."""
    ray, index = tl.program_id(0), tl.arange(0, BLOCK)
    weight = tl.load(weights_ptr + ray * length + index, index < length, other=0.0)
    t = tl.load(t_ptr + ray * length + index, index < length, other=0.0)
    moment = weight * index
    spread = index * (2 * tl.cumsum(weight) - tl.sum(weight)) + (tl.sum(moment) - 2 * tl.cumsum(moment))
    spread *= tl.load(strengths_ptr) * tl.load(delta_ptr + ray)
    distance = t * (length_of(load_vector(directions_ptr, ray, ray >= 0)) / near)
    close = tl.load(strengths_ptr + 1) / tl.where(distance > 1, distance * distance, 1.0)
    if d_total_ptr is None:
        tl.store(out_ptr + ray, tl.sum(weight * (spread + close)) / tl.num_programs(0))
    else:
        slope = (2 * spread + close) * (tl.load(d_total_ptr) / tl.num_programs(0))
        tl.store(out_ptr + ray * length + index, slope, index < length)


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, near: float, *tensors: Tensor) -> Tensor:
        ctx.near = near
        ctx.save_for_backward(*tensors)
        return _launch(tensors, None, tensors[0].new_empty(len(tensors[0])), near).sum()

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        return None, _launch(tensors, d_total, torch.empty_like(tensors[0]), ctx.near), None, None, None, None


def _launch(tensors: tuple[Tensor, ...], d_total: Tensor | None, out: Tensor, near: float) -> Tensor:
    rays, length = tensors[0].shape
    block = max(32, triton.next_power_of_2(length))
    penalty_kernel[(rays,)](*tensors, d_total, out, near, length, block, num_warps=2, enable_fp_fusion=True)
    return out


def penalty(
    weights: Tensor, t: Tensor, delta: Tensor, directions: Tensor, near: float, strengths: Tensor
) -> Tensor:
    return _Penalty.apply(near, *(x.contiguous() for x in (weights, t, delta, directions, strengths)))
