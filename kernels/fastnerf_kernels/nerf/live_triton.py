"""From the pixels' gradients to each sample's, and a list of the samples worth a backward pass.

Each program takes an equal run of rays, and leaves its sums for the next launch. Nothing reaches the host.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.composite_triton import blend_backward
from fastnerf_kernels.nerf import render_torch
from fastnerf_kernels.nerf.field_triton import activate
from fastnerf_kernels.nerf.forward_triton import Kept
from fastnerf_kernels.nerf.render_torch import Options, Samples

RAYS, BLOCK = tl.constexpr(4), tl.constexpr(32)  # a tile is rays by consecutive samples
PROGRAMS = tl.constexpr(1024)  # at most
LARGEST, LOTS = tl.constexpr(render_torch.LARGEST), tl.constexpr(render_torch.LOTS)
RAY_STEP, SAMPLE_STEP = tl.constexpr(render_torch.RAY_STEP), tl.constexpr(render_torch.SAMPLE_STEP)


class Live(NamedTuple):
    d_raw: Tensor  # [R, S, 4] written for the samples that light reached
    d_delta: Tensor | None  # [R, S]
    samples: Tensor  # flat indices
    total: Tensor  # [1] how many there are
    scales: Tensor  # [2] for `d_raw` before it is rounded to fp16, and then for the weights' gradients


@triton.jit
def own_rays(rays: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    each = tl.cdiv(rays, tl.num_programs(0) * RAYS) * RAYS
    return tl.program_id(0) * each, tl.minimum((tl.program_id(0) + 1) * each, rays)


@triton.jit(do_not_specialize=["rays", "length", "delta_row", "delta_column"])
def composite_backward_kernel(
    saved_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    reached_ptr: tl.tensor,
    t_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    d_rgb_ptr: tl.tensor,  # each of these four may be None
    d_depth_ptr: tl.tensor,
    d_opacity_ptr: tl.tensor,
    d_weights_ptr: tl.tensor,
    d_raw_ptr: tl.tensor,
    d_delta_ptr: tl.tensor,  # zeroed, or None
    sizes_ptr: tl.tensor,  # [3, PROGRAMS] of the positive, finite 1-norms of d_raw: sum, maximum and number
    rays: tl.tensor,
    length: tl.tensor,
    delta_row: tl.tensor,
    delta_column: tl.tensor,
    SMOOTH: tl.constexpr,
) -> None:
    """Walks rays from back to front."""
    first, end = own_rays(rays)
    total = tl.zeros((RAYS, BLOCK), tl.float32)
    largest, number = total, total
    while first < end:
        ray = first + tl.arange(0, RAYS)[:, None]
        reached = tl.load(reached_ptr + ray, ray < end, other=0)
        later = tl.zeros((RAYS,), tl.float32)
        start = tl.cdiv(tl.max(reached), BLOCK) * BLOCK
        while start > 0:
            start -= BLOCK
            index = start + tl.arange(0, BLOCK)[None, :]
            sample, used = ray * length + index, index < reached
            weight = tl.load(weights_ptr + sample, used, other=0.0)
            sigma, slope = activate(tl.load(saved_ptr + 3 * rays * length + sample, used, other=0.0), SMOOTH)
            behind = tl.load(saved_ptr + 4 * rays * length + sample, used, other=0.0)
            delta = tl.load(delta_ptr + ray * delta_row + index * delta_column, used, other=0.0)
            d_weight = tl.zeros_like(weight)
            size = d_weight
            for channel in tl.static_range(3):
                d_channel = 0.0
                if d_rgb_ptr is not None:
                    d_channel = tl.load(d_rgb_ptr + 3 * ray + channel, ray < end, other=0.0)
                colour = tl.load(saved_ptr + channel * rays * length + sample, used, other=0.0)
                d_colour = weight * d_channel * colour * (1 - colour)
                tl.store(d_raw_ptr + 4 * sample + channel, d_colour, used)
                d_weight, size = d_weight + colour * d_channel, size + tl.abs(d_colour)
            if d_depth_ptr is not None:
                d_weight += tl.load(t_ptr + sample, used, other=0.0) * tl.load(
                    d_depth_ptr + ray, ray < end, 0.0
                )
            if d_opacity_ptr is not None:
                d_weight += tl.load(d_opacity_ptr + ray, ray < end, other=0.0)
            if d_weights_ptr is not None:
                d_weight += tl.load(d_weights_ptr + sample, used, other=0.0)
            d_tau, later = blend_backward(weight, behind, d_weight, later)
            if d_delta_ptr is not None:
                tl.store(d_delta_ptr + sample, d_tau * sigma, used)
            d_sigma = d_tau * (slope * delta)
            tl.store(d_raw_ptr + 4 * sample + 3, d_sigma, used)
            size += tl.abs(d_sigma)
            size = tl.where(used & (size < float("inf")), size, 0.0)
            total, largest = total + size, tl.maximum(largest, size)
            number += size > 0
        first += RAYS
    tl.store(sizes_ptr + tl.program_id(0), tl.sum(total))
    tl.store(sizes_ptr + PROGRAMS + tl.program_id(0), tl.max(largest))
    tl.store(sizes_ptr + 2 * PROGRAMS + tl.program_id(0), tl.sum(number))


@triton.jit(do_not_specialize=["rays", "length", "most"])
def list_kernel(
    d_raw_ptr: tl.tensor,
    reached_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    counts_ptr: tl.tensor,  # [programs] live samples of each
    samples_ptr: tl.tensor,  # None in the first launch, which only counts; the second also raises `d_raw`
    total_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rays: tl.tensor,
    length: tl.tensor,
    cutoff: tl.tensor,
    most: tl.tensor,
) -> None:
    program = tl.arange(0, PROGRAMS)
    exists = program < tl.num_programs(0)
    number = tl.sum(tl.load(sizes_ptr + 2 * PROGRAMS + program, exists, other=0.0))
    bound = tl.sum(tl.load(sizes_ptr + program, exists, other=0.0)) * (cutoff / tl.maximum(number, 1.0))
    place = 0
    if samples_ptr is not None:
        place = tl.sum(tl.load(counts_ptr + program, program < tl.program_id(0), other=0))
    first, end = own_rays(rays)
    while first < end:
        lane = tl.arange(0, RAYS * BLOCK)
        ray, index = first + lane // BLOCK, lane % BLOCK
        reached = tl.load(reached_ptr + ray, ray < end, other=0)
        blocks = tl.cdiv(tl.max(reached), BLOCK)
        while blocks > 0:
            sample, used = ray * length + index, index < reached
            row_ptr = d_raw_ptr + 4 * sample[:, None] + tl.arange(0, 4)[None, :]
            d_raw = tl.load(row_ptr, used[:, None], other=0.0)
            size = tl.sum(tl.abs(d_raw), axis=1)
            lot = ((ray % LOTS * RAY_STEP + index * SAMPLE_STEP) & (LOTS - 1)) + 0.5
            live = (used & ~(size <= lot * (bound / LOTS))).to(tl.int32)
            if samples_ptr is not None:
                raised = (live != 0) & (size < bound)
                tl.store(row_ptr, d_raw * (bound / tl.where(raised, size, 1.0))[:, None], raised[:, None])
                tl.store(samples_ptr + place + tl.cumsum(live, axis=0) - 1, sample, live != 0)
            place, index, blocks = place + tl.sum(live), index + BLOCK, blocks - 1
        first += RAYS
    if samples_ptr is None:
        tl.store(counts_ptr + tl.program_id(0), place)
    elif tl.program_id(0) == tl.num_programs(0) - 1:
        largest = tl.max(tl.load(sizes_ptr + PROGRAMS + program, exists, other=0.0))
        scale = tl.exp2(-tl.ceil(tl.log2(tl.maximum(largest, 1e-30) / LARGEST)))
        tl.store(total_ptr, place)
        tl.store(scales_ptr, scale)
        tl.store(scales_ptr + 1, tl.maximum(place / most, 1.0) / scale)


def live_samples(
    samples: Samples,
    weights: Tensor,
    kept: Kept,
    d_outputs: tuple[Tensor | None, ...],  # of rgb, depth, opacity and weights
    options: Options,
    smooth: bool,
) -> Live:
    t = samples.t
    rays, length = t.shape
    programs = max(min(triton.cdiv(rays, RAYS.value), PROGRAMS.value), 1)
    live = Live(
        d_raw=t.new_empty(rays, length, 4),
        d_delta=torch.zeros_like(t) if samples.delta.requires_grad else None,
        samples=samples.counts.new_empty(rays * length),
        total=samples.counts.new_empty(1),
        scales=t.new_empty(2),
    )
    common = {"d_raw_ptr": live.d_raw, "reached_ptr": kept.reached, "rays": rays, "length": length}
    common |= {"sizes_ptr": t.new_empty(3, PROGRAMS.value), "enable_fp_fusion": True, "num_warps": 1}
    d_rgb, d_depth, d_opacity, d_weights = (x if x is None else x.contiguous() for x in d_outputs)
    composite_backward_kernel[(programs,)](
        saved_ptr=kept.saved,
        weights_ptr=weights,
        t_ptr=t,
        delta_ptr=samples.delta,
        d_rgb_ptr=d_rgb,
        d_depth_ptr=d_depth,
        d_opacity_ptr=d_opacity,
        d_weights_ptr=d_weights,
        d_delta_ptr=live.d_delta,
        delta_row=samples.delta.stride(0),
        delta_column=samples.delta.stride(1),
        SMOOTH=smooth,
        **common,
    )
    counts = samples.counts.new_empty(programs)
    for listed in (None, live.samples):
        list_kernel[(programs,)](
            counts_ptr=counts,
            samples_ptr=listed,
            total_ptr=live.total,
            scales_ptr=live.scales,
            cutoff=float(options.cutoff),
            most=options.capacity(samples),
            **common,
        )
    return live
