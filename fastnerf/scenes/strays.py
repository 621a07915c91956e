"""Finding the few cameras that are not where their pictures were taken.

A view is left out only if nothing confirms it and something speaks against it.
"""

import numpy as np
import torch

from fastnerf.scenes.stereo import Matches, match
from fastnerf.scenes.thumbnails import Pinholes, Thumbnails, sample

EFFORT = 24e6  # pixels to decode; a larger scene spends them on the views that look the least usual
MIN_POINTS = 12  # in a view, to compare colours
SAME_SIDE = np.cos(np.radians(40))  # from there a point is probably in sight, and has its colour
MOST = 0.2  # of the views; where more seem wrong, it is the pictures that cannot be trusted


def isolated(positions: np.ndarray, gap: float = 2) -> np.ndarray:  # [V, 3] -> [V] bool
    """The few cameras that are parted from all the others by `gap` times the radius of those."""
    distances = np.linalg.norm(positions - np.median(positions, axis=0), axis=1)
    ordered = np.sort(distances)
    few = np.arange(len(ordered))[:0:-1] <= MOST * len(ordered)
    parted = few & (np.diff(ordered) > gap * ordered[:-1]) & (ordered[:-1] > 0)
    return distances >= ordered[1:][parted].min(initial=np.inf)


def find_strays(
    cameras: Pinholes, thumbnails: Thumbnails, references: list[int], matches: Matches
) -> list[int]:
    if not matches.reliable:
        middle = np.median(cameras.positions, axis=0, keepdims=True)
        return np.flatnonzero(
            isolated(cameras.positions, 10) & ~cameras.project(middle)[1].numpy()[:, 0]
        ).tolist()

    far = isolated(cameras.positions)
    rows, columns = (x[:: 1 + len(cameras) // 5000] for x in matches.located.nonzero())  # to bound memory
    points, colours, sources = (
        matches.points[rows, columns],
        matches.colours[rows, columns, :3],
        np.array(references)[rows],
    )
    places, inside = cameras.project(points)
    share = inside.float().mean(dim=1).numpy()
    common = np.percentile(share, 25)
    blind = (share < 0.25 * common) & (common > 0.15)  # where the other views do share their content
    # Far cameras come first, and then those that see the least of the content.
    order = np.argsort(share - far, kind="stable")
    affordable = np.cumsum([thumbnails.effort(index) for index in order]) <= EFFORT
    examined = order[affordable | (np.arange(len(order)) < 4 + far.sum())].tolist()[:200]

    pictures = thumbnails[examined]
    seen = sample(pictures[:, :3], places[examined]).transpose(1, 2).numpy()
    sights = _unit(points - cameras.positions[sources])
    likeness, errors = {}, {}
    for index, there in zip(examined, seen):
        usable = (_unit(points - cameras.positions[index]) * sights).sum(axis=1) > SAME_SIDE
        usable &= inside[index].numpy() & (sources != index)
        if usable.sum() >= MIN_POINTS:
            likeness[index] = _correlation(colours[usable], there[usable])
            errors[index] = np.median(np.abs(colours[usable] - there[usable]).mean(axis=1))
    usual, usual_error = (float(np.median(list(x.values()) or [0])) for x in (likeness, errors))

    # In a sparse capture, good views too can lack any neighbour to confirm them.
    strays, dense = [], len(cameras) >= 12 and matches.support > 0.25
    for index, misplaced in zip(examined, _far_from_twin(pictures, cameras.apart(examined)[:, examined])):
        if (
            likeness.get(index, -1) > 0.5 * max(usual, 0.6)
            or errors.get(index, np.inf) < 1.5 * usual_error + 0.03
        ):
            continue
        contradicted = index in likeness and usual > 0.6
        suspect = far[index] or (dense and misplaced and (contradicted or blind[index]))
        # Alone and so far off that the content is a speck, a view can match the others only by chance.
        lost = far[index] and far.sum() < 3 and (share[index] == 0 or places[index].std(dim=0).max() < 0.03)
        if lost or (suspect and not _matches_neighbours(cameras, thumbnails, index, matches)):
            strays.append(index)
    return sorted(index for index in strays if far[index] or len(strays) <= max(MOST * len(examined), 1))


def _matches_neighbours(cameras: Pinholes, thumbnails: Thumbnails, index: int, usual: Matches) -> bool:
    """The second try leaves out the nearest neighbour, which may be the stray one."""
    for ranks in ((0, 1, 2, 3), (1, 2, 3, 4)):
        own = match(cameras, thumbnails, [index], usual.errors.shape[1], ranks)
        if own.tried.sum() < MIN_POINTS or own.support > 0.25 * usual.support:
            return True
    return False


def _far_from_twin(pictures: torch.Tensor, apart: np.ndarray) -> list[bool]:  # [V, 4, H, W], [V, V]
    """Whether each picture is as like another as most are, though their cameras are unusually far apart."""
    coarse = torch.nn.functional.adaptive_avg_pool2d(pictures, 12)
    contrast, coarse = coarse.var(dim=(2, 3)).sum(dim=1).sqrt() + 1e-6, coarse.flatten(1)
    least, twins = torch.cdist(coarse, coarse).fill_diagonal_(torch.inf).min(dim=1)
    differences, gaps = (least / contrast).numpy(), apart[np.arange(len(apart)), twins.numpy()]
    return ((differences < 1.2 * np.median(differences)) & (gaps > 1.5 * np.median(gaps))).tolist()


def _correlation(first: np.ndarray, second: np.ndarray) -> float:  # [N, 3] each
    first, second = (_unit((x - x.mean(axis=0)).ravel()) for x in (first, second))
    return float(first @ second)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-6)
