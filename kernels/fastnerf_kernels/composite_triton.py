"""Transmittance compositing, as device functions over a tile of rays by consecutive samples."""

import triton
import triton.language as tl


@triton.jit
def blend(
    tau: tl.tensor,  # [rays, samples] optical depth; zero where there is no sample
    light: tl.tensor,  # [rays] transmittance in front of the tile
    stop: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each sample's weight, and the transmittance behind it."""
    # The cap keeps `passed` a normal number, so that dividing by it undoes its share of the product.
    passed = tl.exp(-tl.minimum(tau, 50.0, propagate_nan=tl.PropagateNan.ALL))
    behind = light[:, None] * tl.cumprod(passed, axis=1)
    before = behind / passed
    # A NaN must reach the pixel: the optimiser skips the step only if it sees one.
    weight = tl.where(before <= stop, 0.0, before * (1 - passed))
    return weight, tl.where(tau > 50.0, 0.0, behind)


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
