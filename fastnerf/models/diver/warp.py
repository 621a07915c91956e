"""From the model's coordinates to those in which DIVeR's voxels are cubes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from fastnerf.core.space import INNER, Rays, Space, Vector, constant
from fastnerf.models.base import Pixels
from fastnerf_kernels.diver.contraction_torch import ARM, contract, expand

EVEN = (1.0, 1.0, 1.0)
STRIDE = 0.5  # a quarter of the cameras' usual distance
LAYERS = 0.25  # voxels from the near plane to infinity, as a share of those across. Stored runs depend on it.


@dataclass(frozen=True)
class Warp:
    """Each axis is stretched, and then what lies beyond the cube ±1 may be contracted."""

    stretch: Vector = EVEN
    contracted: bool = False

    @classmethod
    def of(cls, space: Space) -> "Warp":
        if space.kind == "forward":
            # Voxels look square. Depth is mirrored, so that the grid begins exactly at infinity.
            across = max((space.upper[i] - space.lower[i]) / space.ndc[i] for i in range(2))
            return cls((1 / space.ndc[0], 1 / space.ndc[1], -LAYERS * across / 2))
        return cls((1 / INNER,) * 3, True) if space.kind == "unbounded" else cls()

    def rays(self, rays: Rays) -> Rays:
        """Before contraction, which is the kernels' work. `t` is unchanged."""
        if self.stretch == EVEN:
            return rays
        stretch = constant(self.stretch, rays.origins.device)
        return Rays(rays.origins * stretch, rays.directions * stretch, rays.views)

    def points(self, points: Tensor) -> Tensor:  # [N, 3] each way
        points = points * points.new_tensor(self.stretch)
        return contract(points) if self.contracted else points

    def undo(self, points: Tensor) -> Tensor:  # [N, 3] each way
        return (expand(points) if self.contracted else points) / points.new_tensor(self.stretch)


UNWARPED = Warp()


@cache
def warped(space: Space) -> Space:
    """The space with the box that the grid fills."""
    if space.kind == "unbounded":
        return replace(space, lower=(-1 - ARM,) * 3, upper=(1 + ARM,) * 3)
    corners = Warp.of(space).points(torch.tensor([space.lower, space.upper], dtype=torch.float64))
    lower, upper = map(tuple, corners.sort(dim=0).values.tolist())
    return replace(space, lower=lower, upper=upper)


def widening(space: Space) -> float:
    """How many times more voxels the grid needs along its longest side than the subject does."""
    if space.kind == "forward":
        box = warped(space)
        frames = max(high - low for low, high in zip(box.lower, box.upper)) * min(space.ndc) / 2
        return min(frames, 2)
    return 1 + ARM if space.kind == "unbounded" else 1


def nearest(space: Space, rays: Rays) -> Tensor:  # [R]
    """The `t` at which rays begin. A walk-around's cameras stand inside the grid, and skip what is close."""
    near = space.near * space.scale if space.kind == "unbounded" else 0
    return near / rays.directions.norm(dim=1).clamp(min=1e-20)


def advanced(rays: Rays, t: Tensor) -> Rays:  # t: [R]
    return rays._replace(origins=rays.origins + t[:, None] * rays.directions)


def from_near(space: Space, rays: Rays) -> tuple[Rays, Callable[[Pixels], Pixels]]:
    """Rays that start where they begin, and what gives their pixels the depths of the given rays.

    In a walk-around, a step of `t` is then STRIDE long, so that the kernels' disparities have no units.
    """
    if space.kind != "unbounded":
        return rays, lambda pixels: pixels
    near, pace = space.near * space.scale, 1 / rays.directions.norm(dim=1).clamp(min=1e-20)
    steps = rays.directions * (STRIDE * pace[:, None])

    def restore(pixels: Pixels) -> Pixels:
        return pixels._replace(depth=pace * (STRIDE * pixels.depth + near * pixels.opacity))

    return Rays(rays.origins.add(steps, alpha=near / STRIDE), steps, rays.views), restore
