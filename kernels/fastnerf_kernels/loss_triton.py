"""The squared error of a batch of pixels: two launches forward, and one back."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels import loss_torch
from fastnerf_kernels.loss_torch import Record, Targets

BLOCK = tl.constexpr(256)  # rays a program; their colours are padded to four channels
TINY = tl.constexpr(loss_torch.TINY)


@triton.jit
def _colours(first: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Offsets of BLOCK rows of a [count, 3] tensor, and which exist."""
    row, channel = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    return 3 * row + channel, (row < count) & (channel < 3)


@triton.jit
def _misplacement(
    depth_ptr: tl.tensor, opacity: tl.tensor, stops_ptr: tl.tensor, ray: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each ray's loss, and its slopes by depth and opacity."""
    depth, row = tl.load(depth_ptr + ray, real, other=0.0), stops_ptr + 4 * ray
    target, a, b = tl.load(row, real, 0.0), tl.load(row + 1, real, 0.0), tl.load(row + 2, real, 0.0)
    weight, tolerance = tl.load(row + 3, real, 0.0) * opacity, a * opacity + b * depth + TINY
    off = (depth - target * opacity) / tolerance
    slope = weight / tolerance * (2 * off / (1 + off * off))
    return weight * tl.log(1 + off * off), slope * (1 - b * off), -slope * (target + a * off)


@triton.jit(do_not_specialize=["rays", "views"])
def pixel_kernel(
    predicted_ptr: tl.tensor,
    depth_ptr: tl.tensor,  # None if `stops_ptr` is
    opacity_ptr: tl.tensor,
    exposure_ptr: tl.tensor,  # or None
    rgb_ptr: tl.tensor,
    background_ptr: tl.tensor,
    used_ptr: tl.tensor,
    odds_ptr: tl.tensor,
    view_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    stops_ptr: tl.tensor,  # or None
    rays: tl.tensor,
    views: tl.tensor,
    sums_ptr: tl.tensor = None,  # forward: [3, programs] the loss, the fair error and its weight
    tiles_ptr: tl.tensor = None,
    d_loss_ptr: tl.tensor = None,  # backward
    d_predicted_ptr: tl.tensor = None,
    d_depth_ptr: tl.tensor = None,
    d_opacity_ptr: tl.tensor = None,
    d_exposure_ptr: tl.tensor = None,  # zeroed
) -> None:
    ray = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = ray < rays
    place, inside = _colours(tl.program_id(0) * BLOCK, rays)
    gain = 1.0
    if exposure_ptr is not None:
        mean, first = tl.zeros((4,), tl.float32), 0
        while first < views:
            offsets, exists = _colours(first, views)
            mean, first = (
                mean + tl.sum(tl.load(exposure_ptr + offsets, exists, 0.0), axis=0) / views,
                first + BLOCK,
            )
        own = 3 * tl.load(view_ptr + ray, real, other=0)[:, None] + tl.arange(0, 4)[None, :]
        gain = tl.exp(tl.load(exposure_ptr + own, inside, other=0.0) - mean[None, :])
    exposed = tl.load(predicted_ptr + place, inside, other=0.0) * gain
    background, used = tl.load(background_ptr + place, inside, other=0.0), tl.load(used_ptr + ray, real, 0.0)
    opacity = tl.load(opacity_ptr + ray, real, other=0.0)
    residual = exposed + (1 - opacity[:, None]) * background - tl.load(rgb_ptr + place, inside, other=0.0)
    misplaced, by_depth, by_opacity = 0.0, 0.0, 0.0
    if stops_ptr is not None:
        misplaced, by_depth, by_opacity = _misplacement(depth_ptr, opacity, stops_ptr, ray, real)
    if sums_ptr is not None:
        error = used * tl.sum(residual * residual, axis=1) / 3
        tl.store(sums_ptr + tl.program_id(0), tl.sum(error + used * misplaced) / rays)
        error, odds = tl.where(error < float("inf"), error, 0.0), tl.load(odds_ptr + ray, real, 1.0)
        tl.store(sums_ptr + tl.num_programs(0) + tl.program_id(0), tl.sum(error / odds))
        tl.store(sums_ptr + 2 * tl.num_programs(0) + tl.program_id(0), tl.sum(used / odds))
        if tiles_ptr is not None:
            tile = tl.load(tile_ptr + ray, real, other=0)
            tl.atomic_add(tiles_ptr + 2 * tile, error, real, "relaxed")
            tl.atomic_add(tiles_ptr + 2 * tile + 1, 1.0, real, "relaxed")
    else:
        d_error = used * (tl.load(d_loss_ptr) / rays)
        d_residual = residual * (d_error[:, None] * (2 / 3))
        tl.store(d_predicted_ptr + place, d_residual * gain, inside)
        tl.store(d_opacity_ptr + ray, d_error * by_opacity - tl.sum(d_residual * background, axis=1), real)
        if stops_ptr is not None:
            tl.store(d_depth_ptr + ray, d_error * by_depth, real)
        if exposure_ptr is not None:
            tl.atomic_add(d_exposure_ptr + own, d_residual * exposed, inside, "relaxed")
            d_mean, first = tl.sum(d_residual * exposed, axis=0)[None, :] / views, 0
            while first < views:
                offsets, exists = _colours(first, views)
                tl.atomic_add(
                    d_exposure_ptr + offsets, tl.broadcast_to(-d_mean, (BLOCK, 4)), exists, "relaxed"
                )
                first += BLOCK


@triton.jit(do_not_specialize=["programs"])
def total_kernel(
    sums_ptr: tl.tensor,
    rest_ptr: tl.tensor,  # or None
    loss_ptr: tl.tensor,
    error_ptr: tl.tensor,  # or None
    programs: tl.tensor,
    PROGRAMS: tl.constexpr,
) -> None:
    program = tl.arange(0, PROGRAMS)
    loss = tl.sum(tl.load(sums_ptr + program, program < programs, other=0.0))
    if rest_ptr is not None:
        loss += tl.load(rest_ptr)
    tl.store(loss_ptr, loss)
    if error_ptr is not None:
        error = tl.sum(tl.load(sums_ptr + programs + program, program < programs, other=0.0))
        error /= tl.maximum(
            tl.sum(tl.load(sums_ptr + 2 * programs + program, program < programs, 0.0)), 1e-10
        )
        before = tl.load(error_ptr)
        tl.store(error_ptr, tl.where(before > 0, before + 0.1 * (error - before), error))


class _PixelLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rgb: Tensor,
        depth: Tensor | None,
        opacity: Tensor,
        exposure: Tensor | None,
        rest: Tensor | None,
        targets: Targets,
        record: Record | None,
    ) -> Tensor:
        programs = triton.cdiv(len(rgb), BLOCK.value)
        sums, loss = rgb.new_empty(3, programs), rgb.new_empty(())
        tiles, error = record or (None, None)
        _launch(rgb, depth, opacity, exposure, *targets, sums_ptr=sums, tiles_ptr=tiles)
        total_kernel[(1,)](
            sums,
            rest,
            loss,
            error,
            programs,
            max(32, triton.next_power_of_2(programs)),
            num_warps=1,
            enable_fp_fusion=True,
        )
        ctx.save_for_backward(rgb, depth, opacity, exposure, *targets)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        rgb, depth, opacity, exposure, *_ = saved = ctx.saved_tensors
        d_rgb, d_opacity = torch.empty_like(rgb), torch.empty_like(opacity)
        d_depth = None if depth is None else torch.empty_like(depth)
        d_exposure = None if exposure is None else torch.zeros_like(exposure)
        _launch(
            *saved,
            d_loss_ptr=d_loss,
            d_predicted_ptr=d_rgb,
            d_depth_ptr=d_depth,
            d_opacity_ptr=d_opacity,
            d_exposure_ptr=d_exposure,
        )
        return d_rgb, d_depth, d_opacity, d_exposure, d_loss if ctx.needs_input_grad[4] else None, None, None


def _launch(
    rgb: Tensor,
    depth: Tensor | None,
    opacity: Tensor,
    exposure: Tensor | None,
    *targets: Tensor | None,
    **outputs: Any,
) -> None:
    views = 0 if exposure is None else len(exposure)
    pixel_kernel[(triton.cdiv(len(rgb), BLOCK.value),)](
        rgb, depth, opacity, exposure, *targets, len(rgb), views, enable_fp_fusion=True, **outputs
    )


def pixel_loss(
    rgb: Tensor,
    depth: Tensor,
    opacity: Tensor,
    exposure: Tensor | None,
    rest: Tensor | None,
    targets: Targets,
    record: Record | None,
) -> Tensor:
    known = None if targets.stops is None else depth.contiguous()
    return _PixelLoss.apply(rgb.contiguous(), known, opacity.contiguous(), exposure, rest, targets, record)
