"""A box that stands upright in the scene, outside which nothing is drawn."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.space import Rays, Space

EDGES = [[a, b] for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]  # of a box's `vertices`


def upright_axes(space: Space) -> Tensor:  # [3, 3] float64, a row each
    """The scene's axes, tilted the least that makes one of them vertical: often not at all."""
    up = F.normalize(torch.tensor(space.up, dtype=torch.float64), dim=0)
    identity, vertical = torch.eye(3, dtype=torch.float64), up.abs().argmax()
    nearest = identity[vertical] * up[vertical].sign()
    turn = torch.outer(nearest, up) - torch.outer(up, nearest)
    return identity + turn + turn @ turn / (1 + up @ nearest)


@dataclass(frozen=True)
class Crop:
    box: tuple[float, ...]  # the lowest corner and the highest, along the upright axes
    space: Space

    @cached_property
    def axes(self) -> Tensor:
        return upright_axes(self.space)

    @property
    def corners(self) -> Tensor:  # [2, 3] along the upright axes
        return torch.tensor(self.box, dtype=torch.float64).view(2, 3)

    @property
    def vertices(self) -> Tensor:  # [8, 3] in the scene's coordinates, z fastest
        return torch.cartesian_prod(*self.corners.T) @ self.axes

    @cached_property
    def planes(self) -> Tensor:  # [6, 4] float32
        """Rows that give no negative product with (x, y, z, 1) inside, in the model's coordinates."""
        space, (lower, upper) = self.space, self.corners - self.axes @ self.axes.new_tensor(self.space.centre)
        normals = self.axes @ self.axes.new_tensor(space.rotation).T
        planes = torch.cat(
            [torch.cat([normals, -normals]), space.scale * torch.cat([-lower, upper])[:, None]], 1
        )
        if space.kind == "forward":  # NDC is projective, so planes stay planes
            x, y, z, w = planes.unbind(1)
            planes = torch.stack([x / space.ndc[0], y / space.ndc[1], -w / 2, w / 2 - z], dim=1)
        return planes.float()

    def span(self, rays: Rays) -> tuple[Tensor, Tensor]:  # [R] each
        """First and last `t` of each ray in the box; both zero for a miss."""
        normals, offsets = self.planes.to(rays.origins.device).split(3, dim=1)
        slope = rays.directions @ normals.T
        crossing = -(rays.origins @ normals.T + offsets.T) / torch.where(slope == 0, 1e-20, slope)
        first = crossing.where(slope >= 0, 0).amax(dim=1).clamp(min=0)
        last = crossing.where(slope < 0, torch.inf).amin(dim=1)
        return first.where(first < last, 0), last.where(first < last, 0)

    def contains(self, points: Tensor) -> Tensor:  # [N, 3] in the scene's coordinates -> [N] bool
        lower, upper = self.corners.to(points.device)
        upright = points @ self.axes.T.to(points.device)
        return ((lower <= upright) & (upright <= upper)).all(dim=1)

    def __str__(self) -> str:
        size = float(self.corners.diff(dim=0).min())
        digits = max(0, 3 - int(torch.tensor(size).log10().floor()))
        return "--crop " + " ".join(f"{x:.{digits}f}" for x in self.box)
