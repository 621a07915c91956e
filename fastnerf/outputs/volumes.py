"""Values on a lattice that are negative inside a surface: from depth maps, or from the density."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.progress import track
from fastnerf.outputs.scan import CHUNK, Lattice, View, distances
from fastnerf.runs.run import Run

PRIOR = 0.05  # the weight, against a view that faces a point squarely, of the guess there
BULGE = 2.5  # how much farther solid reaches into unseen space than air does; at 1, a ball's base caves in


def fused(views: list[View], lattice: Lattice) -> tuple[Tensor, Tensor]:  # [X, Y, Z] each
    """The mean signed distance, with a guess where nothing was seen; and where much was."""

    def sums(points: Tensor) -> Tensor:
        return torch.stack(distances(views, points.to(views[0].eye.device)))

    total, weights = _sampled(lattice, sums, 2, "Fusing depth")
    guess = _guess(
        total / weights.clamp(min=PRIOR), weights, torch.cat([view.hits() for view in views]).cpu()
    )
    return total.add_(guess, alpha=PRIOR).div_(weights + PRIOR), weights > 1


@torch.no_grad()
def level_set(run: Run, lattice: Lattice, level: float) -> Tensor:  # [X, Y, Z]
    space, backend = run.space, run.model.backend

    def values(points: Tensor) -> Tensor:
        points = space.points(lattice.to_scene(points).to(backend.device))
        inside = points.isfinite().all(dim=1)
        if space.kind != "unbounded":  # a network has values beyond its box, which nothing trained
            lower, upper = points.new_tensor([space.lower, space.upper])
            inside &= ((lower <= points) & (points <= upper)).all(dim=1)
        density = points.new_zeros(len(points))
        if inside.any():
            with run.lock, backend.current():
                density[inside] = torch.cat([run.model.density(part) for part in points[inside].split(2**16)])
        # Density spans decades across a surface. Squashed, it interpolates without terraces.
        return 2 * level / (density.nan_to_num()[None] + level) - 1

    return _sampled(lattice, values, 1, "Sampling density")[0]


def _sampled(lattice: Lattice, function: Callable[[Tensor], Tensor], channels: int, label: str) -> Tensor:
    x, y, z = (torch.arange(count).float() for count in lattice.shape)
    volume, thickness = torch.empty(channels, *lattice.shape), max(1, CHUNK // (len(y) * len(z)))
    for start in track(range(0, len(x), thickness), label):
        slab = slice(start, start + thickness)
        volume[:, slab] = function(torch.cartesian_prod(x[slab], y, z)).view(channels, -1, len(y), len(z))
    return volume


def _guess(values: Tensor, weights: Tensor, hits: Tensor) -> Tensor:  # hits: [N, 3]
    """-1 near what was seen to be inside, else 1.

    No guess reaches beyond the seen surface, so what was never seen from below gets a flat base.
    """
    from scipy import ndimage

    guess, hits = torch.ones_like(values), hits.round().long()
    hits = hits[((hits >= 0) & (hits < torch.tensor(values.shape))).all(dim=1)]
    surface = hits[values[hits.unbind(1)].abs() < 0.25]  # the hits that other views agree with
    if len(surface):
        seen, inside = (x[::2, ::2, ::2].numpy() for x in (weights > PRIOR, values < 0))
        to_solid, to_air = (ndimage.distance_transform_edt(~(seen & x)) for x in (inside, ~inside))
        solid = F.interpolate(torch.from_numpy(to_solid < BULGE * to_air)[None, None].float(), scale_factor=2)
        within = tuple(slice(low, high + 1) for low, high in zip(*surface.aminmax(dim=0)))
        guess[within] = 1 - 2 * solid[0, 0][within]
    return guess
