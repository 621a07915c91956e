"""Where an object lies that reaches past the edges of its pictures."""

import numpy as np
import torch
import torch.nn.functional as F

from fastnerf.core.cameras import evenly_spaced
from fastnerf.scenes.backdrop import Backdrop
from fastnerf.scenes.stereo import match
from fastnerf.scenes.thumbnails import Pinholes, Thumbnails, sample

VIEWS = 24
PUSH = np.linspace(1, 1.6, 13)
OUTLIERS = 2  # points allowed beyond each face


def object_bounds(thumbnails: Thumbnails, backdrop: Backdrop) -> np.ndarray | None:  # [2, 3]
    """The box of the matched points that lie in the silhouettes; None if the frames hold the object."""
    cameras, chosen = Pinholes.of(thumbnails.views), evenly_spaced(len(thumbnails.views), VIEWS)
    pictures = thumbnails[chosen]
    if backdrop.transparent:
        solid = pictures[:, 3:] > 0.1
    else:
        solid = (pictures[:, :3] - torch.tensor(backdrop.colour)[:, None, None]).abs().amax(
            1, keepdim=True
        ) > 0.03
    cut = solid.sum(dim=(1, 2, 3)) > solid[..., 1:-1, 1:-1].sum(dim=(1, 2, 3))
    if cut.float().mean() < 0.25:
        return None
    matches = match(cameras, thumbnails, chosen, 32)
    if not matches.reliable:
        return None
    # Few patches fall on an object's tips, so each point is pushed outward as far as the silhouettes let it.
    points = matches.points[matches.located]
    middle = np.percentile(points, [5, 95], axis=0).mean(axis=0)
    pushed = middle + PUSH[:, None, None] * (points - middle)
    places, inside = cameras[chosen].project(pushed.reshape(-1, 3))
    against = inside & (sample(F.max_pool2d(solid.float(), 3, 1, 1), places)[:, 0] == 0)
    witnesses = inside.sum(dim=0)
    possible = (witnesses >= 3) & (against.sum(dim=0) <= witnesses // 12)  # a mask may have a hole
    steps = possible.view(len(PUSH), -1).cumprod(dim=0).sum(dim=0).numpy()
    points = np.concatenate([points[steps > 0], pushed[steps - 1, np.arange(len(points))][steps > 0]])
    return np.sort(points, axis=0)[[OUTLIERS, -1 - OUTLIERS]] if len(points) > 10 * OUTLIERS else None
