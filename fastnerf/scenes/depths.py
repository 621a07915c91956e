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
from fastnerf.scenes.images import Size, in_threads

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


def known_depths(views: Sequence[View], files: bool, stereo: bool, near: float) -> Depths | None:
    """From these views alone. `files` allows their depth maps, and `stereo` a search for points.

    `near` is the depth at which the scene's content is expected to begin.
    """
    mapped = [index for index, view in enumerate(views) if files and view.depth]
    points = keypoints.triangulated(views) or (keypoints.matched(views) if stereo else {})
    if mapped:
        side = min(SIDE, math.isqrt(CELLS // len(views)))
        maps = _gathered(views, mapped, side, lambda index: _reduced(_read(views[index]), side) * MILLIMETRES)
        if scale := _scale(maps, points, near):
            log.info("Using the depth maps of %d views.", len(mapped))
            return Depths(maps.mul_(scale), measured=True)
    if not points:
        return None
    log.info("Guessing depths from %d points in %d views.", sum(map(len, points.values())), len(points))
    points = keypoints.shared(points, views)
    maps = _gathered(views, list(points), keypoints.SIDE, lambda i: keypoints.filled(points[i], views[i]))
    return Depths(maps, measured=False)


def look_up(maps: Tensor, view: Tensor | int, places: Tensor) -> Tensor:  # [N, 2] from 0 to 1 -> [N, 2]
    x, y = (places * maps.shape[1]).long().clamp(0, maps.shape[1] - 1).unbind(dim=1)
    return maps[view, y, x]


def check_turn(depth: np.ndarray, size: Size, name: object) -> None:
    """Refuse a map that is portrait where its image is landscape, or the reverse."""
    height, width = depth.shape
    if (width - height) * (size[0] - size[1]) < 0:
        raise UserError(
            f"The depth map {name} is {width}×{height}, but its image is {size[0]}×{size[1]}. "
            "Turn it to lie as the image's stored pixels do."
        )


def _gathered(views: Sequence[View], indices: list[int], side: int, make: Callable[[int], Tensor]) -> Tensor:
    maps = np.zeros((len(views), side, side, 2), np.float32)
    in_threads(lambda index: np.copyto(maps[index], make(index).numpy()), indices)
    return torch.from_numpy(maps)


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
    check_turn(values, view.size, path)
    depth = np.array(values, np.float32)
    depth[depth == 2**16 - 1] = 0  # sensors mark what they could not measure with either end of their range
    return depth


def _reduced(depth: np.ndarray, side: int) -> Tensor:  # [H, W] -> [side, side, 2]
    """A cell that straddles an edge gets a large error. `depth` is overwritten, to save memory."""
    inverse = torch.from_numpy(depth)[None].reciprocal_().nan_to_num_(0, 0, 0).clamp_(min=0)
    share, *sums = (
        F.adaptive_avg_pool2d(f(inverse), side)[0] for f in (torch.sign, torch.positive, torch.square)
    )
    mean, square = (x / share.clamp(min=1e-30) for x in sums)
    return torch.stack([mean, (square - mean**2).clamp(min=0).sqrt() + ERROR * mean], dim=2).float()


def _scale(maps: Tensor, points: dict[int, Tensor], near: float) -> float | None:
    """What brings measured inverse depths to the poses' units; None if they cannot be used."""
    if not maps.any():
        log.warning("Not using the depth maps: they hold no depth above zero.")
        return None
    pairs = [rows[:, 2] / look_up(maps, view, rows[:, :2])[:, 0] for view, rows in points.items()]
    ratios = torch.cat([torch.empty(0), *pairs])
    if len(ratios := ratios[ratios.isfinite()]) < keypoints.FEWEST:
        if (maps[..., 0] * near > 2).sum() > 0.9 * maps[..., 0].count_nonzero():
            log.warning(
                "Not using the depth maps: nearly all their depths are far below %.3g, where the scene "
                "begins. A file must count 1000 to a unit of the poses, as millimetres do to a metre.",
                near,
            )
            return None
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
    log.info("To agree with the photos, the depths in the maps are multiplied by %.4g.", 1 / scale)
    return scale
