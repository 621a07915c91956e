"""Depths at scattered places in some views, found from those views alone, and maps that fill the gaps.

Points come by view, as [N, 3]: x and y as shares of the image, and inverse depth along the optical axis.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.cameras import evenly_spaced
from fastnerf.scenes.capture import View, cameras_of
from fastnerf.scenes.stereo import match
from fastnerf.scenes.survey import survey_thumbnails
from fastnerf.scenes.thumbnails import Pinholes, distort

FEWEST = 12  # points in a view
CELLS = 32  # along each side of an image; a view keeps one point in each
CLOUD = 20_000  # the most points that the views lend each other
GAP = 0.04  # in the image's size: a view borrows no point this near one of its own, which may hide it
CROWD = 0.1  # likewise, the distance within which points share one vote
REFERENCES, PATCHES = 48, 128
RANKS = 0, 2, 5  # of the neighbours that stereo compares; wider apart than for a check, for finer depths
PARALLAX = 0.005  # radians, RMS, by which a point's rays must differ
SIDE = 64  # of a filled map
BLUR = 0.02  # in the image's width: points nearer than this count alike
COLOUR = 0.3  # the distance across the image that is worth a whole unit of colour
REACH = 0.1  # the relative error of a guess one image away from any point


def triangulated(views: Sequence[View]) -> dict[int, Tensor]:
    """COLMAP's points. It placed them with every view's help, so they are placed again without the others."""
    listed = [np.empty((0, 3)) if view.keypoints is None else view.keypoints for view in views]
    rows, cameras = torch.from_numpy(np.concatenate(listed)), cameras_of(views)
    view = torch.repeat_interleave(torch.tensor([len(part) for part in listed]))
    _, point, counts = rows[:, 2].unique(return_inverse=True, return_counts=True)
    origins, directions = cameras.rays(view, rows[:, :2].nan_to_num(0, 0, 0))
    origins, unit = origins - cameras.poses[0, :, 3], F.normalize(directions, dim=1)
    across = torch.eye(3) - unit[:, :, None] * unit[:, None]
    normal = across.new_zeros(len(counts), 3, 3).index_add_(0, point, across)
    pull = across.new_zeros(len(counts), 3, 1).index_add_(0, point, across @ origins[..., None])
    offsets = torch.linalg.solve(normal + 1e-12 * torch.eye(3), pull)[point, :, 0] - origins
    fixed = torch.linalg.eigvalsh(normal)[:, 0] > PARALLAX**2 * counts
    used = fixed[point] & (F.cosine_similarity(offsets, unit, eps=1e-30) > 0.9999)
    inverse = directions.norm(dim=1) / offsets.norm(dim=1)
    found = torch.column_stack([rows[:, :2] / cameras.sizes[view], inverse])[used]
    return _enough(dict(enumerate(found.split(view[used].bincount(minlength=len(views)).tolist()))))


def matched(views: Sequence[View]) -> dict[int, Tensor]:
    """The patches that stereo locates, in an even sample of the views."""
    if not (thumbnails := survey_thumbnails(list(views))):
        return {}
    cameras, found = Pinholes.of(views), {}
    for index in evenly_spaced(len(views), REFERENCES):
        matches = match(cameras, thumbnails, [index], PATCHES, RANKS)
        if matches.reliable:
            places = cameras[[index]].project(matches.points[matches.located])[0][0]
            inverse = torch.from_numpy(1 / matches.depths[matches.located])
            found[index] = torch.column_stack([(distort(places, views[index]) + 1) / 2, inverse])
    return _enough(found)


def shared(points: dict[int, Tensor], views: Sequence[View]) -> dict[int, Tensor]:
    """With other views' points, where a view has none of its own. Few views find any on a bare wall."""
    cameras, pinholes, placed = cameras_of(views), Pinholes.of(views), []
    for index, rows in points.items():
        origins, directions = cameras.rays(torch.tensor([index]), rows[:, :2] * cameras.sizes[index])
        placed.append(origins + directions / rows[:, 2:])
    every, found = torch.cat(placed), {}
    cloud = every[evenly_spaced(len(every), CLOUD)].numpy()
    for index, own in points.items():
        (places,), (seen,) = pinholes[[index]].project(cloud)
        depths = torch.from_numpy((cloud - pinholes.positions[index]) @ pinholes.matrices[index, 2])
        places = (distort(places[seen], views[index]) + 1) / 2
        rows = _thinned(torch.column_stack([places, 1 / depths[seen]]).float())
        found[index] = torch.cat([own, rows[torch.cdist(rows[:, :2], own[:, :2]).amin(dim=1) > GAP]])
    return found


def filled(points: Tensor, view: View) -> Tensor:  # [N, 3] -> [SIDE, SIDE, 2] inverse depth and its error
    """Each cell fits a plane to the points that are near it and like it in colour."""
    smallest = view.photo.copies[max(view.photo.copies)]
    colours, alpha = (torch.tensor(smallest.thumbnail((SIDE, SIDE))) * (COLOUR / 255)).split([3, 1], dim=2)
    centres = (torch.arange(SIDE) + 0.5) / SIDE
    cells = torch.cat([torch.stack(torch.meshgrid(centres, centres, indexing="xy"), dim=2), colours], dim=2)
    x, y = (points[:, :2] * SIDE).long().clamp(0, SIDE - 1).T
    shown = alpha[y, x, 0] > 0  # the surroundings of a cut-out object say nothing of its depth
    points, x, y = points[shown], x[shown], y[shown]
    if len(points) < FEWEST:
        return torch.zeros(SIDE, SIDE, 2)
    known, scale = torch.cat([points[:, :2], colours[y, x]], dim=1), points[:, 2].median()
    inverse = points[:, 2] / scale
    # A false match differs from most of its neighbours.
    apart = torch.cdist(known, known)
    around = inverse[apart.topk(7, largest=False).indices].median(dim=1).values
    trust = 1 / (1 + ((inverse - around) / (0.1 * around + 0.02)) ** 4)
    # A crowd of points on a textured object must not outvote a lone one on the bare floor behind it.
    trust = trust / (-((apart / CROWD) ** 2)).exp().sum(dim=1)
    cells = cells.flatten(0, 1)
    squares = torch.cdist(cells, known).square_().add_(BLUR**2)
    weights = F.normalize(trust * squares**-3, p=1, dim=1)
    values = torch.column_stack([points[:, :2], inverse]).double()
    mean = weights.double() @ values
    moments = (weights.double() @ (values[:, :, None] * values[:, None]).flatten(1)).view(-1, 3, 3)
    spread = moments - mean[:, :, None] * mean[:, None]
    slope = torch.linalg.solve(spread[:, :2, :2] + BLUR**2 * torch.eye(2), spread[:, :2, 2])
    guess = mean[:, 2] + (slope * (cells[:, :2] - mean[:, :2])).sum(dim=1)
    misfit = (spread[:, 2, 2] - (slope * spread[:, :2, 2]).sum(dim=1)).clamp(min=0).sqrt()
    error = misfit + REACH * squares.amin(dim=1).sqrt()
    # Too far a guess is hidden by whatever the photos put in front of it. Too near a one becomes a floater.
    guess = (guess - error / 2).maximum(error / 10)
    return (scale * torch.stack([guess, error], dim=1)).float().view(SIDE, SIDE, 2)


def _enough(found: dict[int, Tensor]) -> dict[int, Tensor]:
    return {index: _thinned(rows.float()) for index, rows in found.items() if len(rows) >= FEWEST}


def _thinned(rows: Tensor) -> Tensor:
    """The point of median depth in each cell of the image, in the order given."""
    cells = (rows[:, :2] * CELLS).floor() @ torch.tensor([1.0, CELLS])
    order = torch.from_numpy(np.lexsort((rows[:, 2].numpy(), cells.numpy())))
    counts = cells[order].unique_consecutive(return_counts=True)[1]
    return rows[order[counts.cumsum(dim=0) - 1 - counts // 2].sort().values]
