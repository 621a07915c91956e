"""The space that a model lives in, and the way there from the scene's own coordinates.

Model coordinates are `scale * rotation @ (x - centre)`, and then:

- bounded: nothing more. The content lies in the box, about ±1.5.
- forward: NeRF's normalised device coordinates. The mean camera sits at the origin and looks down -z, with
  +y up. The plane z = -1 maps to z = -1 and infinity to z = 1.
- unbounded: rays stay straight, and the model contracts each point beyond ±INNER into ±2 INNER or less.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from fastnerf_kernels.nerf import occupancy_torch

Vector = tuple[float, float, float]
INNER = 1.5


class Rays(NamedTuple):
    """Rays in model coordinates; each field is contiguous [R, 3] float32."""

    origins: Tensor
    directions: Tensor  # not normalised; outside forward space, `t` means what it does in the scene
    views: Tensor  # the unit direction that colour depends on


@dataclass(frozen=True)
class Space:
    kind: Literal["bounded", "forward", "unbounded"] = "bounded"
    centre: Vector = (0.0, 0.0, 0.0)
    rotation: tuple[Vector, Vector, Vector] = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
    scale: float = 1.0
    lower: Vector = (-1.5, -1.5, -1.5)  # the box, in model coordinates: after NDC or contraction
    upper: Vector = (1.5, 1.5, 1.5)
    near: float = 2.0  # the content's depth from the cameras, in the scene's units
    far: float = 6.0
    ndc: tuple[float, float] = (1.0, 1.0)  # 2 f / width and 2 f / height
    up: Vector = (0.0, 0.0, 1.0)  # in the scene's coordinates
    background: Vector = (1.0, 1.0, 1.0)  # seen where a ray stops nowhere

    @property
    def radius(self) -> float:
        """Points beyond this cube are contracted; 0 for none."""
        return INNER if self.kind == "unbounded" else 0.0

    def rays(self, origins: Tensor, directions: Tensor) -> Rays:  # [R, 3] each, in the scene's coordinates
        origins, directions = self.aligned(origins, directions)
        views = F.normalize(directions, dim=1, eps=1e-30)
        if self.kind == "forward":
            focal = constant(self.ndc, origins.device, origins.dtype)
            start, slope = self._near_plane(origins, directions)
            # A ray that does not point forward meets nothing: it is parked outside the box.
            ahead = directions[:, 2:] < 0
            xy = torch.where(ahead, origins[:, :2] + start * directions[:, :2], 1e3)
            origins = F.pad(focal * xy, (0, 1), value=-1)
            directions = F.pad(focal * (slope - xy) * ahead, (0, 1), value=2)
        return Rays(*(x.float().contiguous() for x in (origins, directions, views)))

    def depth(
        self,
        origins: Tensor,  # [R, 3] in the scene's coordinates
        directions: Tensor,  # [R, 3]
        depth: Tensor,  # [R] sum of weight * t along the model's rays
        opacity: Tensor,  # [R]
    ) -> Tensor:  # [R] opacity * t along the scene's rays
        if self.kind != "forward":
            return depth
        origins, directions = self.aligned(origins, directions)
        t = (depth / opacity.clamp(min=1e-10)).clamp(max=1 - 1e-3)  # t = 1 is infinitely far
        return (opacity * (origins[:, 2] + 1 / (1 - t)) / (-directions[:, 2]).clamp(min=1e-20)).float()

    def points(self, points: Tensor) -> Tensor:  # [N, 3] in the scene's coordinates
        """Model coordinates of points: after NDC, before contraction."""
        points = self.aligned(points, points)[0]
        if self.kind == "forward":
            depth = (-points[:, 2:]).clamp(min=1e-6)
            focal = constant(self.ndc, points.device, points.dtype)
            points = torch.cat([focal * points[:, :2] / depth, 1 - 2 / depth], dim=1)
        return points.float()

    def to_scene(self, points: ArrayLike) -> np.ndarray:  # [N, 3], before any NDC or contraction
        """The scene's own coordinates of points in the model's."""
        return np.asarray(points) @ np.array(self.rotation) / self.scale + self.centre

    def span(self, rays: Rays) -> tuple[Tensor, Tensor]:  # [R] each
        """See `occupancy_torch.span`."""
        box = constant((self.lower, self.upper), rays.origins.device)
        return occupancy_torch.span(rays.origins, rays.directions, box, self.radius, self.near * self.scale)

    def aligned(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        # float64, because surveyed scenes lie millions of units from their origin.
        matrix = self.scale * constant(self.rotation, origins.device, torch.float64).T
        centre = constant(self.centre, origins.device, torch.float64)
        return (origins.double() - centre) @ matrix, directions.double() @ matrix

    @staticmethod
    def _near_plane(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The `t` at which rays cross z = -1, and their sideways motion per unit of depth."""
        forward = torch.where(directions[:, 2:] < 0, -directions[:, 2:], torch.inf)
        return (1 + origins[:, 2:]) / forward, directions[:, :2] / forward


@cache
@torch.inference_mode(False)  # a later caller may want gradients
def constant(values: tuple, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor uploaded once and kept: a CUDA graph cannot hold a copy from the host. Do not modify it."""
    return torch.tensor(values, dtype=dtype, device=device)
