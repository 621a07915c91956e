"""Rays and depths to pixels in one launch, and the way back from pixels to each sample's raw outputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.composite_triton import blend, blend_backward
from fastnerf_kernels.nerf.backward_triton import field_backward
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.field_triton import (
    TILE,
    activate,
    column_of,
    head,
    head_matrices,
    layout,
    pack,
    point_on_ray,
    product,
    programs,
    trunk,
    view_layer,
)
from fastnerf_kernels.nerf.render_torch import Rendered, Samples, live_samples

RAYS, STRIDE = tl.constexpr(8), tl.constexpr(16)  # a tile is 8 rays by 16 consecutive samples
SAVED = tl.constexpr(5)  # planes [R, S] kept for the backward pass: colour, light behind, d tau / d raw_sigma


@triton.jit(do_not_specialize=["rays", "length", "delta_row", "delta_column"])
def render_kernel(
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    t_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    count_ptr: tl.tensor,
    noise_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,  # [R] rays by falling count, so that those in a tile end together
    scratch_ptr: tl.tensor,
    pixels_ptr: tl.tensor,  # [R, 5] colour, depth, opacity
    weights_ptr: tl.tensor,  # [R, S] zeroed
    saved_ptr: tl.tensor,  # [SAVED, R, S] or None
    reached_ptr: tl.tensor,  # [R] samples that light reached
    rays: tl.tensor,
    length: tl.tensor,
    delta_row: tl.tensor,
    delta_column: tl.tensor,
    stop: tl.tensor,
    SMOOTH: tl.constexpr,
    RADIUS: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    ROW: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """A program marches RAYS rays a tile at a time, carrying their light, until all have ended or are opaque.
    It keeps no activations; the backward pass recomputes them."""
    lane = tl.arange(0, TILE)
    row_ptr = scratch_ptr + (tl.program_id(0) * TILE + lane)[:, None] * ROW
    head_ptr, view_ptr, colour_ptr = head_matrices(matrices_ptr, P, D)
    first = tl.program_id(0) * RAYS
    while first < rays:
        exists = first + tl.arange(0, RAYS) < rays
        ray = tl.load(order_ptr + first + tl.arange(0, RAYS), exists, other=0).to(tl.int32)
        count = tl.load(count_ptr + ray, exists, other=0)
        light = tl.full((RAYS,), 1.0, tl.float32)
        reached = tl.zeros((RAYS,), tl.int32)
        red, green, blue = light * 0, light * 0, light * 0
        depth, opacity = light * 0, light * 0
        done = 0
        while done < tl.max(tl.where(light > stop, count, 0)):
            # The network sees the tile as one list of samples, and compositing as rays by samples.
            lane_exists = first + lane // STRIDE < rays
            lane_ray = tl.load(order_ptr + first + lane // STRIDE, lane_exists, other=0).to(tl.int32)
            lane_used = done + lane % STRIDE < tl.load(count_ptr + lane_ray, lane_exists, other=0)
            lane_t = tl.load(t_ptr + lane_ray * length + done + lane % STRIDE, lane_used, other=0.0)
            x, y, z = point_on_ray(origins_ptr, directions_ptr, lane_ray, lane_t, lane_used, RADIUS)
            trunk(row_ptr, x, y, z, matrices_ptr, biases_ptr, P, ROW, 2, SLAB)
            if D > 0:
                view_layer(row_ptr, views_ptr, lane_ray, lane_used, view_ptr, biases_ptr, P, D, ROW, SLAB)
            raw = head(row_ptr + (ROW - 256), head_ptr, biases_ptr, SLAB)
            if D > 0:
                raw = product(raw, row_ptr, colour_ptr, 128, SLAB)

            index = done + tl.arange(0, STRIDE)[None, :]
            sample, used = ray[:, None] * length + index, index < count[:, None]
            raw_sigma = tl.reshape(column_of(raw, 3), (RAYS, STRIDE))
            if noise_ptr is not None:
                raw_sigma += tl.load(noise_ptr + sample, used, other=0.0)
            sigma, slope = activate(raw_sigma, SMOOTH)
            delta = tl.load(delta_ptr + ray[:, None] * delta_row + index * delta_column, used, other=0.0)
            weight, behind = blend(tl.where(used, sigma * delta, 0.0), light, stop)
            r = tl.sigmoid(tl.reshape(column_of(raw, 0), (RAYS, STRIDE)))
            g = tl.sigmoid(tl.reshape(column_of(raw, 1), (RAYS, STRIDE)))
            b = tl.sigmoid(tl.reshape(column_of(raw, 2), (RAYS, STRIDE)))
            red += tl.sum(weight * r, axis=1)
            green += tl.sum(weight * g, axis=1)
            blue += tl.sum(weight * b, axis=1)
            depth += tl.sum(weight * tl.load(t_ptr + sample, used, other=0.0), axis=1)
            opacity += tl.sum(weight, axis=1)
            lit = used & ((weight != 0) | (behind > stop))
            reached = tl.maximum(reached, tl.max(tl.where(lit, index + 1, 0), axis=1))
            light = tl.min(behind, axis=1)
            tl.store(weights_ptr + sample, weight, used)
            if saved_ptr is not None:
                tl.store(saved_ptr + sample, r, used)
                tl.store(saved_ptr + rays * length + sample, g, used)
                tl.store(saved_ptr + 2 * rays * length + sample, b, used)
                tl.store(saved_ptr + 3 * rays * length + sample, behind, used)
                tl.store(saved_ptr + 4 * rays * length + sample, slope * delta, used)
            done += STRIDE
        tl.store(pixels_ptr + 5 * ray, red, exists)
        tl.store(pixels_ptr + 5 * ray + 1, green, exists)
        tl.store(pixels_ptr + 5 * ray + 2, blue, exists)
        tl.store(pixels_ptr + 5 * ray + 3, depth, exists)
        tl.store(pixels_ptr + 5 * ray + 4, opacity, exists)
        tl.store(reached_ptr + ray, reached, exists)
        first += tl.num_programs(0) * RAYS


@triton.jit(do_not_specialize=["rays", "length"])
def composite_backward_kernel(
    saved_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    reached_ptr: tl.tensor,
    d_pixels_ptr: tl.tensor,  # [R, 5]; depth's column is ignored
    d_weights_ptr: tl.tensor,  # [R, S] or None
    d_raw_ptr: tl.tensor,  # [R, S, 4] written for the samples that light reached
    size_ptr: tl.tensor,  # [R, S] zeroed; the 1-norm of d_raw
    rays: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns RAYS rays and walks them from back to front."""
    ray = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[:, None]
    reached = tl.load(reached_ptr + ray, ray < rays, other=0)
    d_red = tl.load(d_pixels_ptr + 5 * ray, ray < rays, other=0.0)
    d_green = tl.load(d_pixels_ptr + 5 * ray + 1, ray < rays, other=0.0)
    d_blue = tl.load(d_pixels_ptr + 5 * ray + 2, ray < rays, other=0.0)
    d_opacity = tl.load(d_pixels_ptr + 5 * ray + 4, ray < rays, other=0.0)
    later = tl.zeros((RAYS,), tl.float32)
    end = tl.cdiv(tl.max(reached), BLOCK) * BLOCK
    while end > 0:
        end -= BLOCK
        index = end + tl.arange(0, BLOCK)[None, :]
        sample, used = ray * length + index, index < reached
        weight = tl.load(weights_ptr + sample, used, other=0.0)
        r = tl.load(saved_ptr + sample, used, other=0.0)
        g = tl.load(saved_ptr + rays * length + sample, used, other=0.0)
        b = tl.load(saved_ptr + 2 * rays * length + sample, used, other=0.0)
        behind = tl.load(saved_ptr + 3 * rays * length + sample, used, other=0.0)
        d_weight = r * d_red + g * d_green + b * d_blue + d_opacity
        if d_weights_ptr is not None:
            d_weight += tl.load(d_weights_ptr + sample, used, other=0.0)
        d_tau, later = blend_backward(weight, behind, d_weight, later)
        d_sigma = d_tau * tl.load(saved_ptr + 4 * rays * length + sample, used, other=0.0)
        d_r, d_g, d_b = (
            weight * d_red * r * (1 - r),
            weight * d_green * g * (1 - g),
            weight * d_blue * b * (1 - b),
        )
        tl.store(d_raw_ptr + 4 * sample, d_r, used)
        tl.store(d_raw_ptr + 4 * sample + 1, d_g, used)
        tl.store(d_raw_ptr + 4 * sample + 2, d_b, used)
        tl.store(d_raw_ptr + 4 * sample + 3, d_sigma, used)
        tl.store(size_ptr + sample, tl.abs(d_r) + tl.abs(d_g) + tl.abs(d_b) + tl.abs(d_sigma), used)


class _Render(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrices: Tensor, biases: Tensor, field: Field, samples: Samples, stop: float, cutoff: float
    ) -> tuple[Tensor, Tensor]:
        t = samples.t
        rays, length = t.shape
        grid, arguments = programs(triton.cdiv(rays, RAYS.value), t.device), layout(field, slots=2)
        matrices = matrices.half()
        pixels, weights, reached = t.new_empty(rays, 5), torch.zeros_like(t), torch.empty_like(samples.counts)
        saved = t.new_empty(SAVED.value, rays, length) if any(ctx.needs_input_grad) else None
        render_kernel[(grid,)](
            matrices_ptr=matrices,
            biases_ptr=biases,
            origins_ptr=samples.origins,
            directions_ptr=samples.directions,
            views_ptr=samples.views,
            t_ptr=t,
            delta_ptr=samples.delta,
            count_ptr=samples.counts,
            noise_ptr=samples.noise,
            order_ptr=samples.counts.argsort(descending=True, stable=True),
            scratch_ptr=matrices.new_empty(grid * TILE.value, arguments["ROW"]),
            pixels_ptr=pixels,
            weights_ptr=weights,
            saved_ptr=saved,
            reached_ptr=reached,
            rays=rays,
            length=length,
            delta_row=samples.delta.stride(0),
            delta_column=samples.delta.stride(1),
            stop=float(stop),
            SMOOTH=field.smooth,
            RADIUS=field.radius,
            **arguments,
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(matrices, biases, saved, weights, reached)
        ctx.inputs = field, samples, cutoff
        return pixels, weights

    @staticmethod
    def backward(ctx: Any, d_pixels: Tensor | None, d_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        matrices, biases, saved, weights, reached = ctx.saved_tensors
        field, samples, cutoff = ctx.inputs
        rays, length = weights.shape
        d_raw, size = weights.new_empty(rays, length, 4), torch.zeros_like(weights)
        composite_backward_kernel[(triton.cdiv(rays, RAYS.value),)](
            saved_ptr=saved,
            weights_ptr=weights,
            reached_ptr=reached,
            d_pixels_ptr=weights.new_zeros(rays, 5) if d_pixels is None else d_pixels.contiguous(),
            d_weights_ptr=None if d_weights is None else d_weights.contiguous(),
            d_raw_ptr=d_raw,
            size_ptr=size,
            rays=rays,
            length=length,
            BLOCK=64,
        )
        gradients = field_backward(field, matrices, biases, samples, d_raw, live_samples(size, cutoff))
        return *gradients, None, None, None, None


def render(field: Field, samples: Samples, stop: float, cutoff: float, dtype: torch.dtype) -> Rendered:
    """Scale the loss: raw gradients are rounded to fp16."""
    samples.check()
    if (dtype, samples.t.dtype, samples.counts.dtype) != (torch.float16, torch.float32, torch.int32):
        raise ValueError(
            f"need fp16 operands, fp32 t and int32 counts: {dtype, samples.t.dtype, samples.counts.dtype}"
        )
    if samples.t.numel() * SAVED.value >= 2**31:
        raise ValueError(f"{tuple(samples.t.shape)} samples would overflow 32-bit offsets; split the rays")
    dense = {k: v.contiguous() for k, v in samples._asdict().items() if v is not None and k != "delta"}
    pixels, weights = _Render.apply(*pack(field), field, samples._replace(**dense), stop, cutoff)
    return Rendered(pixels[:, :3], pixels[:, 3].detach(), pixels[:, 4], weights)
