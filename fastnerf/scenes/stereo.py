"""Plane-sweep stereo on thumbnails: how well cameras explain their pictures, and where the content lies.

Each of G reference views gives N patches of P pixels. A patch is slid through D depths along its ray, and
compared with what K neighbouring views show there. It is found if two of them show it at the same depth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.scenes.thumbnails import Pinholes, Thumbnails, sample

NEIGHBOURS = (0, 1, 3)  # by rank: the last gives a wider baseline
MIN_CONTRAST = 0.012  # a patch's standard deviation; JPEG noise and smooth skies have less
FOUND = 0.3  # the most squared error in a match, as a share of the patch's variance
BRIGHTNESS = 0.1  # the weight of an error common to a whole patch, which exposure and gloss also cause
COARSE, FINE = (torch.cartesian_prod(s, s) for s in (torch.linspace(-2, 2, 3), torch.linspace(-3, 3, 5)))


class Matches(NamedTuple):
    tried: np.ndarray  # [G, N] bool: the patch has contrast, and does not stand still in the frame
    errors: np.ndarray  # [G, N] at the best depth; infinite where not tried
    located: np.ndarray  # [G, N] bool: found at one finite depth only
    cornered: np.ndarray  # [G, N] bool: the patch changes in every direction, unlike an edge or a shading
    depths: np.ndarray  # [G, N]
    points: np.ndarray  # [G, N, 3]
    colours: np.ndarray  # [G, N, 4]

    @property
    def found(self) -> np.ndarray:  # [G, N] bool
        return self.errors < FOUND

    @property
    def agreement(self) -> float:
        """The share of patches found."""
        return float(self.found.sum() / max(self.tried.sum(), 1))

    @property
    def support(self) -> float:
        """The share of patches located."""
        return float(self.located.sum() / max(self.tried.sum(), 1))

    @property
    def reliable(self) -> bool:
        """Whether the points are too many for chance, which locates up to 7% with unrelated cameras."""
        return self.support > 0.12 and self.located.sum() >= 20


def match(
    cameras: Pinholes,
    thumbnails: Thumbnails,
    references: Sequence[int],
    patches: int,
    ranks: Sequence[int] = NEIGHBOURS,
) -> Matches:
    others = _neighbours(cameras, references, ranks)  # [G, K]
    own, theirs = _smooth(thumbnails[references]), _smooth(thumbnails[others.ravel().tolist()])
    centres = _choose_patches(own, thumbnails, patches)  # [G, N, 2]

    # A place x at inverse depth r lands in a neighbour at `homography @ x + r * epipole`.
    offsets = cameras.positions[references, None] - cameras.positions[others]
    baseline = np.linalg.norm(offsets, axis=2).mean(axis=1).clip(min=1e-30)  # [G] the unit of depth
    matrices = cameras.matrices
    homography = torch.from_numpy(matrices[others] @ np.linalg.inv(matrices[references, None])).float()
    epipole = torch.from_numpy(
        np.einsum("gkij,gkj->gki", matrices[others], offsets / baseline[:, None, None])
    )
    epipole = epipole.float()

    def at_infinity(places: Tensor) -> Tensor:  # [G, ..., 2] -> [G, K, ..., 3]
        return torch.einsum("gkij,g...j->gk...i", homography, F.pad(places, (0, 1), value=1))

    def errors(pattern: Tensor, inverse: Tensor) -> Tensor:  # [P, 2], [G, N, D] -> [G, N, D]
        places = centres[:, None] + (pattern * thumbnails.pixel)[:, None]  # [G, P, N, 2]
        shift = inverse[:, None, None, :, :, None] * epipole[:, :, None, None, None]
        x = at_infinity(places)[..., None, :] + shift  # [G, K, P, N, D, 3]
        landed = (x[..., :2] / x[..., 2:].clamp(min=1e-6)).clamp(-2, 2)
        inside = landed[:, :, len(pattern) // 2].abs().amax(dim=-1) < 1
        seen = sample(theirs, landed.flatten(0, 1)).unflatten(0, others.shape)
        return _second_least(_error(sample(own, places), seen).where(inside, torch.inf))

    # Nothing is sought nearer than half a baseline, or less with a lens wide enough to show it twice.
    limit, steps = 4 / min(float(np.median(cameras.focals)), 2), max(thumbnails.size) * 2 // 3
    inverse = _inverse_depths(at_infinity(centres)[:, 0], epipole[:, 0], limit, steps)
    coarse = errors(COARSE, inverse)
    best = coarse.argmin(dim=2, keepdim=True)
    before, after = (inverse.gather(2, (best + step).clamp(0, steps - 1)) for step in (-1, 1))
    inverse = torch.lerp(before, after, torch.linspace(0, 1, 7))
    error, choice = errors(FINE, inverse).min(dim=2)
    inverse = inverse.gather(2, choice[..., None])[..., 0]

    # What stands still in the frame, as a watermark or the room around a turntable does, tells nothing.
    places = centres[:, None] + (FINE * thumbnails.pixel)[:, None]
    patch = sample(own, places)
    unmoved = sample(theirs, places.repeat_interleave(others.shape[1], dim=0)).unflatten(0, others.shape)
    moves = _second_least(_error(patch, unmoved[..., None]))[..., 0] > FOUND / 2
    tried = moves & (patch.var(dim=2).mean(dim=1) > MIN_CONTRAST**2)
    error = error.where(tried, torch.inf)
    rival = coarse.where((torch.arange(steps) - best).abs() > 3, torch.inf).amin(dim=2)
    located = (error < FOUND) & (rival > 2 * coarse.amin(dim=2) + 0.05) & (inverse > 0.01)
    depths = baseline[:, None] / inverse.clamp(min=1e-6).numpy()
    points = cameras.positions[references, None] + depths[..., None] * cameras[references].directions(centres)
    colours = patch.mean(dim=2).transpose(1, 2)
    return Matches(
        tried.numpy(),
        error.numpy(),
        located.numpy(),
        _cornered(patch).numpy(),
        depths,
        points,
        colours.numpy(),
    )


def _neighbours(cameras: Pinholes, references: Sequence[int], ranks: Sequence[int]) -> np.ndarray:  # [G, K]
    """The views that stand nearest and look the same way, past those too close to show any parallax."""
    apart = cameras.apart(references)
    apart[np.arange(len(references)), references] = -1
    places = np.unique(np.minimum(ranks, len(cameras) - 2))
    skipped = np.minimum((apart < 0.2).sum(axis=1), np.clip(len(cameras) // 8, 1, 20))
    return np.take_along_axis(apart.argsort(axis=1, kind="stable"), skipped[:, None] + places, axis=1)


def _smooth(images: Tensor) -> Tensor:  # [V, 4, H, W]
    """Blurred to suit the sweep's steps, with alpha as a fourth and fainter colour."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    return F.avg_pool2d(F.avg_pool2d(padded, 2, 1), 2, 1) * torch.tensor([1, 1, 1, 0.5])[:, None, None]


def _choose_patches(images: Tensor, thumbnails: Thumbnails, count: int) -> Tensor:  # [G, N, 2]
    """The place of most contrast in each cell of a grid, for an even sample of the cells that have any."""
    contrast = (F.avg_pool2d(images.square(), 5, 1) - F.avg_pool2d(images, 5, 1).square()).mean(dim=1)
    contrast, index = F.max_pool2d(F.pad(contrast[:, 1:-1, 1:-1], (3, 3, 3, 3)), 5, return_indices=True)
    contrast, index = contrast.flatten(1), index.flatten(1)
    shuffled = torch.arange(index.shape[1]) * 0.618034 % 1
    order = (shuffled + (contrast < MIN_CONTRAST**2)).argsort(dim=1)[:, : min(count, index.shape[1] // 2)]
    return thumbnails.places().flatten(0, 1)[index.gather(1, order)]


def _inverse_depths(start: Tensor, epipole: Tensor, limit: float, steps: int) -> Tensor:  # [G, N, D]
    """Those at which `start + r * epipole`, [G, N, 3] and [G, 3], crosses a thumbnail in even steps."""
    edges = torch.tensor([[1.0, 0, 1], [-1, 0, 1], [0, 1, 1], [0, -1, 1]]).T  # positive on the inner side
    value, slope = start @ edges, (epipole @ edges)[:, None]
    crossing = -value / slope
    first = crossing.where(slope > 0, 0).amax(dim=2, keepdim=True).clamp(0, limit)
    last = crossing.where(slope < 0, limit).amin(dim=2, keepdim=True).clamp(0, limit)
    w_first, w_last = ((start[..., 2:] + r * epipole[:, None, 2:]).clamp(min=1e-3) for r in (first, last))
    u = torch.linspace(0, 1, steps)
    return torch.lerp(first / w_first, last / w_last, u) / torch.lerp(1 / w_first, 1 / w_last, u)


def _error(patch: Tensor, seen: Tensor) -> Tensor:  # [G, C, P, N], [G, K, C, P, N, D] -> [G, K, N, D]
    difference = seen - patch[:, None, ..., None]
    error = difference.square().mean(dim=(2, 3)) - (1 - BRIGHTNESS) * difference.mean(dim=3).square().mean(
        dim=2
    )
    return error / (patch.var(dim=2, correction=0).mean(dim=1)[:, None, :, None] + 1e-9)


def _cornered(patch: Tensor) -> Tensor:  # [G, C, 25, N] -> [G, N]
    square = patch.unflatten(2, (5, 5))
    x, y = (slope[:, :, 1:-1, 1:-1] for slope in torch.gradient(square, dim=(2, 3)))
    xx, xy, yy = ((a * b).sum(dim=(1, 2, 3)) for a, b in ((x, x), (x, y), (y, y)))
    return xx * yy - xy**2 > 0.1 * (xx + yy) ** 2


def _second_least(errors: Tensor) -> Tensor:  # [G, K, ...] -> [G, ...]
    """One neighbour of three may be blocked, or stray."""
    return errors.sort(dim=1).values[:, 1]
