"""All of space in one grid, with rays that stay straight piece by piece (after MERF, Reiser et al. 2023).

The cube ±1 stays as it is. Beyond each face lies a pyramid, in which a point's *reach* is its largest
coordinate. The pyramid becomes a slab on that face, ARM thick: sideways a point is divided by its reach, and
outward it is even in 1 / reach. That map is projective, so a ray has one straight *piece* in each of the
seven regions that it crosses, and chords stay exact. N counts pieces.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.diver import traverse_torch
from fastnerf_kernels.diver.traverse_torch import Chords, Voxels

ARM = 0.5  # MERF's is 1, which takes 2.4 times the cells for depths that photos hardly tell apart
HORIZON = 500.0  # the reach at which rays end
# Cut from each end of a piece. Regions meet at voxels' faces, and a sliver past one would be a full hit.
GAP = 1e-4


class Pieces(NamedTuple):
    """Ray by ray, front to back. Each is `origin + s * direction` once contracted, from s = 0 to `last`."""

    ray: Tensor  # [N] int64
    origins: Tensor  # [N, 3]
    directions: Tensor  # [N, 3]
    last: Tensor  # [N]
    timing: Tensor  # [N, 3] the ray's `t` at s = 0, the reach there, and its slope in `t`


def region_of(points: Tensor) -> Tensor:  # [N, 3], contracted or not -> [N]
    return F.pad(torch.cat([points, -points], dim=1), (0, 1), value=1).argmax(dim=1)


def contract(points: Tensor) -> Tensor:  # [N, 3] each way
    reach, axis = points.abs().max(dim=1, keepdim=True)
    reach = reach.clamp(min=1)
    return (points / reach).scatter_reduce(1, axis, 1 + ARM - ARM / reach, "prod")


def expand(points: Tensor) -> Tensor:  # [N, 3] each way
    """The inverse of `contract`, as far as the horizon."""
    size, axis = points.abs().max(dim=1, keepdim=True)
    size = size.clamp(min=1)
    reach = ARM / (1 + ARM - size).clamp(min=ARM / HORIZON)
    return (points * reach).scatter_reduce(1, axis, 1 / size, "prod")


def pieces(origins: Tensor, directions: Tensor) -> Pieces:  # [R, 3] each
    """Each region's reach is linear in `t`, and the largest holds. So every next region's is steeper."""
    offsets = F.pad(torch.cat([origins, -origins], dim=1), (0, 1), value=1)  # [R, 7], the cube last
    slopes = F.pad(torch.cat([directions, -directions], dim=1), (0, 1))
    horizon = ((HORIZON - offsets) / slopes).where(slopes > 0, torch.inf).amin(dim=1, keepdim=True)
    t, steeper = torch.zeros_like(horizon), torch.ones_like(slopes, dtype=torch.bool)
    rounds: list[Tensor] = []
    while not rounds or (t < horizon).any():
        region = offsets.addcmul(slopes, t).where(steeper, -torch.inf).max(dim=1, keepdim=True).indices
        offset, slope = offsets.gather(1, region), slopes.gather(1, region)
        steeper = slopes > slope
        crossing = ((offset - offsets) / (slopes - slope)).where(steeper, torch.inf).amin(dim=1, keepdim=True)
        began, t = t, crossing.minimum(horizon).maximum(t)
        rounds.append(torch.cat([began, t, offset, slope, region], dim=1))

    spans, offset, slope, region = torch.stack(rounds, dim=1).split([2, 1, 1, 1], dim=2)
    # Contracted space passes by at about 1 / reach² of the ray's own speed.
    gaps = (
        GAP * offset.addcmul(slope, spans).clamp(1, HORIZON).square() / directions.norm(dim=1)[:, None, None]
    )
    began, ended = spans[..., :1] + gaps[..., :1], spans[..., 1:] - gaps[..., 1:]
    ray, place = (began < ended)[..., 0].nonzero(as_tuple=True)
    began, ended, offset, slope, region = (x[ray, place] for x in (began, ended, offset, slope, region))
    axes = torch.arange(3, device=origins.device)
    outward = ARM * ((region == axes).to(t.dtype) - (region == axes + 3).to(t.dtype))
    reach, directions = offset.addcmul(slope, began), directions[ray]
    sideways = origins[ray].addcmul(began, directions) / reach
    return Pieces(
        ray,
        sideways + outward * (1 - 1 / reach),
        directions - slope * (sideways - outward / reach),
        ((ended - began) / offset.addcmul(slope, ended))[:, 0],
        torch.cat([began, reach, slope], dim=1),
    )


def traverse(voxels: Voxels, origins: Tensor, directions: Tensor, contracted: bool) -> Chords:  # [R, 3] each
    """Every hit, in a grid that may fill contracted space. Depths are the rays' own."""
    if not contracted:
        return traverse_torch.traverse(voxels, origins, directions)
    found = pieces(origins, directions)
    chords = traverse_torch.traverse(voxels, found.origins, found.directions, found.last)
    began, reach, slope = found.timing.index_select(0, chords.ray).unbind(dim=1)
    depth = began + reach * chords.depth / (1 - slope * chords.depth)
    return chords._replace(ray=found.ray.index_select(0, chords.ray), depth=depth)
