"""DIVeR as its model file holds it: it renders and can be edited, but does not train."""

import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.base import Drawable, Pixels
from fastnerf.models.diver.part import Part, draw, draw_between, pack
from fastnerf.models.diver.warp import from_near, nearest


class StoredDiver(Drawable):
    def __init__(self, config: Config, space: Space, backend: Backend, parts: list[Part]) -> None:
        super().__init__(config, space, backend)
        self.parts, self.chunk_rays = parts, chunk_rays(backend)

    def render(self, rays: Rays) -> Pixels:
        rays, restore = from_near(self.space, rays)
        sums = draw(self.parts, rays)
        return restore(Pixels(sums[:, :3], sums[:, 3], sums[:, 4]))

    def render_between(self, rays: Rays, first: Tensor, last: Tensor) -> Pixels:
        sums = draw_between(self.parts, rays, first.maximum(nearest(self.space, rays)), last)
        return Pixels(sums[:, :3], sums[:, 3], sums[:, 4])

    def density(self, points: Tensor) -> Tensor:
        return torch.stack([part.density(points) for part in self.parts]).sum(dim=0)

    def export(self) -> dict[str, Tensor]:
        return pack(self.parts)


def chunk_rays(backend: Backend) -> int:
    return 8192 if not backend.gpu else 1 << 20 if backend.fused else 1 << 16
