"""What is known of the training views' depths: from depth maps, or else from points in the photos.

Either way each view gets a square map, stretched over its image, of inverse depth along the optical axis and
the error to expect in that. An error of zero means that nothing is known.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.errors import UserError
from fastnerf.scenes import keypoints
from fastnerf.scenes.capture import View
from fastnerf.scenes.images import in_threads

log = logging.getLogger(__name__)
SIDE, CELLS = 256, 2**25  # the most in a measured map's side, and in all maps together
ERROR = 0.01  # of a measured depth, relative to it
ALIKE = math.log(1.2)  # how far a map may be from the points and still agree with them
MILLIMETRES = 1000  # to a unit of the poses
ADVICE = (
    "A depth map is a 16-bit PNG, a TIFF or a .npy file, with one channel of millimetres. "
    "--depth-prior photos leaves the maps unused."
)


class Depths(NamedTuple):
    maps: Tensor  # [V, side, side, 2]
    measured: bool  # or else guessed


def known_depths(views: Sequence[View], files: bool, stereo: bool) -> Depths | None:
    """From these views alone. `files` allows their depth maps, and `stereo` a search for points."""
    mapped = [index for index, view in enumerate(views) if files and view.depth]
    points = keypoints.triangulated(views) or (keypoints.matched(views) if stereo else {})
    if mapped:
        side = min(SIDE, math.isqrt(CELLS // len(views)))
        maps = _gathered(len(views), mapped, lambda index: _reduced(_read(views[index]), side) * MILLIMETRES)
        if scale := _scale(maps, points):
            log.info("Using the depth maps of %d views.", len(mapped))
            return Depths(maps * scale, measured=True)
    if not points:
        return None
    log.info("Guessing depths from %d points in %d views.", sum(map(len, points.values())), len(points))
    maps = _gathered(len(views), list(points), lambda index: keypoints.filled(points[index], views[index]))
    return Depths(maps, measured=False)


def look_up(maps: Tensor, view: Tensor | int, places: Tensor) -> Tensor:  # [N, 2] from 0 to 1 -> [N, 2]
    x, y = (places * maps.shape[1]).long().clamp(0, maps.shape[1] - 1).unbind(dim=1)
    return maps[view, y, x]


def _gathered(count: int, indices: list[int], make: Callable[[int], Tensor]) -> Tensor:
    made = torch.stack(in_threads(make, indices))
    return made.new_zeros(count, *made.shape[1:]).index_copy_(0, torch.tensor(indices), made)


def _read(view: View) -> np.ndarray:  # [H, W] float32
    assert view.depth
    path = view.depth.path
    try:
        values = np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else view.depth.numbers()
        values = np.squeeze(values)
    except (OSError, ValueError, EOFError, UserError) as error:
        raise UserError(f"Cannot read the depth map {path} ({error.__cause__ or error}). {ADVICE}") from error
    if values.ndim != 2 or values.dtype.kind not in "uif" or values.itemsize < 2 or not values.size:
        raise UserError(f"The depth map {path} holds {values.dtype} of shape {values.shape}. {ADVICE}")
    (height, width), size = values.shape, view.size
    if (width - height) * (size[0] - size[1]) < 0:
        raise UserError(
            f"The depth map {path} is {width}×{height}, but its image is {size[0]}×{size[1]}. "
            "Turn it to lie as the image's stored pixels do."
        )
    # Sensors mark what they could not measure with either end of their range.
    depth = values.astype(np.float32)
    return np.where(depth == 2**16 - 1, 0, depth)


def _reduced(depth: np.ndarray, side: int) -> Tensor:  # [H, W] -> [side, side, 2]
    """A cell that straddles an edge gets a large error."""
    inverse = 1 / torch.from_numpy(depth)
    known = inverse.isfinite() & (inverse > 0)
    inverse = inverse.where(known, 0)
    share, *sums = F.adaptive_avg_pool2d(torch.stack([known, inverse, inverse**2]), side)
    mean, square = (x / share.clamp(min=1e-30) for x in sums)
    return torch.stack([mean, (square - mean**2).clamp(min=0).sqrt() + ERROR * mean], dim=2).float()


def _scale(maps: Tensor, points: dict[int, Tensor]) -> float | None:
    """What brings measured inverse depths to the poses' units; None if they cannot be used."""
    if not maps.any():
        log.warning("Not using the depth maps: they hold no depth above zero.")
        return None
    pairs = [rows[:, 2] / look_up(maps, view, rows[:, :2])[:, 0] for view, rows in points.items()]
    ratios = torch.cat([torch.empty(0), *pairs])
    if len(ratios := ratios[ratios.isfinite()]) < keypoints.FEWEST:
        return 1.0
    scale = float(ratios.median())
    if (share := float(((ratios / scale).log().abs() < ALIKE).float().mean())) < 0.5:
        log.warning(
            "Not using the depth maps: at any one scale, only %.0f%% of the points in the photos agree with "
            "them. They must hold depth along the optical axis, not disparity or each view's own scale.",
            100 * share,
        )
        return None
    if abs(math.log(scale)) < ALIKE / 2:
        return 1.0
    log.info(
        "By the photos, the depth maps count %.4g to a unit of the poses, not 1000.", MILLIMETRES * scale
    )
    return scale
