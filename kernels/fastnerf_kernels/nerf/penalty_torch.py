"""Penalties on where rays stop, for scenes that photographs leave ambiguous."""

from torch import Tensor


def penalty(
    weights: Tensor,  # [R, S]
    t: Tensor,  # [R, S] anything where the weight is zero
    delta: Tensor,  # [R]
    directions: Tensor,  # [R, 3]
    near: float,  # the distance at which rays start
    strengths: Tensor,  # [2] of `distortion` and `nearness`
) -> Tensor:
    distance = t * (directions.norm(dim=1, keepdim=True) / near)
    return strengths[0] * distortion(weights, delta[:, None]) + strengths[1] * nearness(weights, distance)


def distortion(weights: Tensor, delta: Tensor) -> Tensor:
    """Mean distance between two places where a ray may stop (Mip-NeRF 360, eq. 15), over occupied cells."""
    before = weights.cumsum(dim=1)
    return (2 * before * (before[:, -1:] - before) * delta).sum() / len(weights)


def nearness(weights: Tensor, distance: Tensor) -> Tensor:  # [R, S] each; distance over the nearest allowed
    """Mean inverse square distance at which rays stop. Keeps what few cameras see off their lenses."""
    return (weights / distance.nan_to_num(1).clamp(min=1).square()).sum() / len(weights)
