"""The squared error of a batch of pixels, and the record that training keeps of it."""

from typing import NamedTuple

import torch
from torch import Tensor

TINY = 1e-8  # keeps an empty ray's depth finite


class Targets(NamedTuple):
    """Each field is contiguous, and 32 bits wide."""

    rgb: Tensor  # [R, 3] the truth, over `background`
    background: Tensor  # [R, 3]
    used: Tensor  # [R] each ray's weight: about 1, and 0 for a masked pixel
    odds: Tensor  # [R] of drawing this ray, relative to drawing uniformly, as far as `used` leaves them
    view: Tensor  # [R]
    tile: Tensor  # [R]
    stops: Tensor | None = None  # [R, 4] see `misplacement`; None if no ray's depth is known


class Record(NamedTuple):
    tiles: Tensor  # [tiles, 2] sums of errors and of rays
    error: Tensor  # running mean, as uniformly drawn rays would give it; 0 before the first


def pixel_loss(
    rgb: Tensor,  # [R, 3] with no background
    depth: Tensor,  # [R] sum of weight * t
    opacity: Tensor,  # [R]
    exposure: Tensor | None,  # [views, 3] log gains; only their differences count
    rest: Tensor | None,  # the loss so far
    targets: Targets,
    record: Record | None,  # updated
) -> Tensor:
    if exposure is not None:
        rgb = rgb * (exposure - exposure.mean(dim=0)).index_select(0, targets.view).exp()
    error = (rgb + (1 - opacity[:, None]) * targets.background - targets.rgb).square().mean(dim=1)
    if record is not None:
        note(error.detach(), targets, record)
    if targets.stops is not None:
        error = error + misplacement(depth, opacity, targets.stops)
    loss = (targets.used * error).mean()
    return loss if rest is None else rest + loss


def misplacement(depth: Tensor, opacity: Tensor, stops: Tensor) -> Tensor:  # [R]
    """Cauchy's loss on the mean `t` at which each ray stops, so that a wrong target pulls only weakly.

    A row of `stops` holds the target, the tolerance `a + b t`, and the loss's weight. Colours alone decide
    whether a ray stops at all.
    """
    target, a, b, weight = stops.unbind(dim=1)
    off = (depth - target * opacity) / (a * opacity + b * depth + TINY)
    return weight * opacity.detach() * off.square().log1p()


def note(error: Tensor, targets: Targets, record: Record) -> None:  # error: [R]
    error, fairness = error.nan_to_num(0, 0) * targets.used, targets.used / targets.odds
    record.tiles.index_add_(0, targets.tile, torch.stack([error, torch.ones_like(error)], dim=1))
    mean = (error / targets.odds).sum() / fairness.sum().clamp(min=1e-10)
    record.error.lerp_(mean, torch.where(record.error > 0, 0.1, 1.0))
