"""Transmittance compositing, as device functions."""

import triton
import triton.language as tl

OPAQUE = tl.constexpr(50.0)  # optical depth that lets no light through


@triton.jit
def _multiply_within(start: tl.tensor, x: tl.tensor, next_start: tl.tensor, next_x: tl.tensor) -> tl.tuple:
    return start | next_start, tl.where(next_start != 0, next_x, x * next_x)


@triton.jit
def _add_within(
    start: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    e: tl.tensor,
    next_start: tl.tensor,
    next_a: tl.tensor,
    next_b: tl.tensor,
    next_c: tl.tensor,
    next_d: tl.tensor,
    next_e: tl.tensor,
) -> tl.tuple:
    new = next_start != 0
    a, b, c = next_a + tl.where(new, 0.0, a), next_b + tl.where(new, 0.0, b), next_c + tl.where(new, 0.0, c)
    return start | next_start, a, b, c, next_d + tl.where(new, 0.0, d), next_e + tl.where(new, 0.0, e)


@triton.jit
def running_sums(values: tl.tuple, start: tl.tensor) -> tl.tuple:
    """Five of them, along a list of several rays' samples, beginning again wherever `start` is 1."""
    return tl.associative_scan(
        (start, values[0], values[1], values[2], values[3], values[4]), 0, _add_within
    )[1:]


@triton.jit
def blend(
    tau: tl.tensor,  # [lanes] optical depths of several rays' samples, ray by ray
    start: tl.tensor,  # [lanes] int32: 1 at the first of each ray
    light: tl.tensor,  # [lanes] transmittance in front of that first
    stop: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each sample's weight, the transmittance behind it, and whether light reached it."""
    # The cap keeps `passed` a normal number, so that dividing by it undoes its share of the product.
    passed = tl.exp(-tl.minimum(tau, OPAQUE, propagate_nan=tl.PropagateNan.ALL))
    behind = light * tl.associative_scan((start, passed), 0, _multiply_within)[1]
    before = behind / passed
    # A NaN must reach the pixel: the optimiser skips the step only if it sees one.
    dark = before <= stop
    return tl.where(dark, 0.0, before * (1 - passed)), tl.where(tau > OPAQUE, 0.0, behind), ~dark


@triton.jit
def blend_backward(
    weight: tl.tensor,  # [rays, samples]
    behind: tl.tensor,  # [rays, samples] from `blend`; zero for a sample past `stop`
    d_weight: tl.tensor,  # [rays, samples]
    later: tl.tensor,  # [rays] sum of weight * d_weight over the tiles behind this one
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of `tau`, and `later` for the tile in front. Tiles go back to front."""
    own = weight * d_weight
    hidden = (tl.cumsum(own, axis=1, reverse=True) - own) + later[:, None]
    # An opaque sample's gradient must be exactly zero. Its interval may be 1e10 long, and a fused
    # multiply-add leaves the rounding error of `own` in `hidden`.
    return tl.where(behind == 0, 0.0, behind * d_weight - hidden), later + tl.sum(own, axis=1)
