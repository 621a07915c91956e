"""Each end of a frame in one launch. A program owns BLOCK pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit(do_not_specialize=["width", "start", "count"])
def pinhole_kernel(
    basis_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    ray, axis = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    origin, first = tl.load(basis_ptr + axis, axis < 3, 0.0), tl.load(basis_ptr + 3 + axis, axis < 3, 0.0)
    across, down = tl.load(basis_ptr + 6 + axis, axis < 3, 0.0), tl.load(basis_ptr + 9 + axis, axis < 3, 0.0)
    direction = (
        first
        + ((start + ray) % width).to(tl.float64) * across
        + ((start + ray) // width).to(tl.float64) * down
    )
    length = tl.sqrt(tl.sum(direction * direction, axis=1, keep_dims=True))
    offsets, real = 3 * ray + axis, (ray < count) & (axis < 3)
    tl.store(origins_ptr + offsets, origin, real)
    tl.store(directions_ptr + offsets, direction, real)
    tl.store(views_ptr + offsets, direction * (1 / length), real)


@triton.jit(do_not_specialize=["count"])
def paint_kernel(
    picture_ptr: tl.tensor,
    rgb_ptr: tl.tensor,
    opacity_ptr: tl.tensor,
    background_ptr: tl.tensor,
    count: tl.tensor,
    rgb_strides: tl.tuple,
    opacity_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    ray, channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    real = (ray < count) & (channel < 3)
    rgb = tl.load(rgb_ptr + ray * rgb_strides[0] + channel * rgb_strides[1], real, 0.0)
    opacity = tl.load(opacity_ptr + ray * opacity_stride, ray < count, 0.0)
    value = rgb + (1 - opacity) * tl.load(background_ptr + channel, channel < 3, 0.0)
    value = tl.where(value > 0, tl.minimum(value, 1.0), 0.0)
    tl.store(picture_ptr + 3 * ray + channel, (255 * value + 0.5).to(tl.int32), real)


def pinhole_rays(basis: Tensor, width: int, pixels: range) -> tuple[Tensor, Tensor, Tensor]:
    origins, directions, views = (basis.new_empty(len(pixels), 3, dtype=torch.float32) for _ in range(3))
    pinhole_kernel[(triton.cdiv(len(pixels), BLOCK),)](
        basis_ptr=basis.contiguous(),
        origins_ptr=origins,
        directions_ptr=directions,
        views_ptr=views,
        width=width,
        start=pixels.start,
        count=len(pixels),
        BLOCK=BLOCK,
        enable_fp_fusion=True,
    )
    return origins, directions, views


def paint_(picture: Tensor, rgb: Tensor, opacity: Tensor, background: Tensor) -> None:
    paint_kernel[(triton.cdiv(len(picture), BLOCK),)](
        picture_ptr=picture,
        rgb_ptr=rgb,
        opacity_ptr=opacity,
        background_ptr=background,
        count=len(picture),
        rgb_strides=rgb.stride(),
        opacity_stride=opacity.stride(0),
        BLOCK=BLOCK,
        enable_fp_fusion=True,
    )
