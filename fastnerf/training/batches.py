"""Drawing training rays on the device. Pixels stay bytes, and rays are made for each batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastnerf.core import distributed
from fastnerf.core.space import Rays, constant
from fastnerf.scenes import Scene

TILES_PER_RAY = 64  # so a tile's error is measured about every 64 steps
FLOOR = 0.2  # odds that every tile gets besides its RMS error, as a share of the mean


class Batch(NamedTuple):
    rays: Rays
    jitter: Tensor  # [R] uniform in [0, 1)
    rgb: Tensor  # [R, 3] the truth, over `background`
    background: Tensor  # [R, 3]
    used: Tensor  # [R] bool; false for a masked pixel
    view: Tensor  # [R]
    tile: Tensor  # [R]


class Batches:
    """Picks square tiles of the training images, and then a pixel in each.

    Unless `plain`, tiles with more error are picked more often, and the background is random behind images
    with alpha, so that only empty space can explain a transparent pixel.
    """

    def __init__(self, scene: Scene, size: int, plain: bool, device: torch.device) -> None:
        split = scene.splits["train"]
        self.space, self.size, self.plain, self.device = scene.space, size, plain, device
        self.random_background = not plain and scene.has_alpha
        self.cameras = split.cameras.to(device)
        pixels, mask = split.pixels()
        self.pixels, self.mask = pixels.to(device), None if mask is None else mask.to(device)
        areas = self.cameras.sizes.prod(dim=1)
        self.starts = areas.cumsum(dim=0) - areas

        side = math.ceil(math.sqrt(len(pixels) / (TILES_PER_RAY * size)))
        counts = -(-self.cameras.sizes // side)
        self.view = torch.repeat_interleave(counts.prod(dim=1))
        index = torch.arange(len(self.view), device=device) - torch.searchsorted(self.view, self.view)
        columns, sizes = counts[self.view, 0], self.cameras.sizes[self.view]
        self.corner = torch.stack([index % columns, index // columns], dim=1) * side
        self.extent = (sizes - self.corner).clamp(max=side)
        self.area = self.extent.prod(dim=1) / len(pixels)

        self.error = torch.full_like(self.area, 0.01)  # running mean squared error
        if self.space.kind == "bounded":
            self.error = self._error_of_nothing()
        self.recent = self.area.new_zeros(len(self.area), 2)  # errors and rays since the last `reweigh`
        self.odds = torch.ones_like(self.area)  # relative to drawing pixels uniformly
        self.cdf = self.area.double().cumsum(dim=0)

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by name."""
        return {"error": self.error, "recent": self.recent, "odds": self.odds, "cdf": self.cdf}

    def draw(self) -> Batch:
        """Every process draws the same batch, and keeps its own share."""
        u = torch.rand(self.size, 7, dtype=torch.float64, device=self.device)
        u = u[distributed.rank() :: distributed.size()]
        tile = torch.searchsorted(self.cdf, u[:, 0] * self.cdf[-1], right=True).clamp_(max=len(self.cdf) - 1)
        view, xy, pixel = self._locate(tile, u[:, 1:3])
        colour, alpha = (self.pixels[pixel] / 255).split([3, 1], dim=1)
        background = (
            u[:, 4:].float() if self.random_background else constant(self.space.background, self.device)
        )
        used = torch.ones_like(view, dtype=torch.bool) if self.mask is None else self.mask[pixel]
        rays = self.space.rays(*self.cameras.rays(view, xy + 0.5))
        return Batch(
            rays, u[:, 3].float(), torch.lerp(background, colour, alpha), background, used, view, tile
        )

    def report(self, batch: Batch, error: Tensor) -> Tensor:  # [R] mean squared error of each ray
        """Remember the errors, and return their mean as uniformly drawn rays would give it."""
        error = error.nan_to_num(0, 0) * batch.used
        self.recent.index_add_(0, batch.tile, torch.stack([error, torch.ones_like(error)], dim=1))
        correction = batch.used / self.odds[batch.tile]
        return (error * correction).sum() / correction.sum().clamp(min=1e-10)

    def reweigh(self, early: bool) -> None:
        """Set the odds from the errors so far. Plain batches are uniform, once they are no longer `early`."""
        if not self.plain:
            distributed.average_([self.recent])
            errors, rays = (self.recent * distributed.size()).unbind(dim=1)
            self.error.lerp_(errors / rays.clamp(min=1), 1 - 0.7**rays)
        self.recent.zero_()
        odds = (self.error + 1e-12) ** (0.5 if early or not self.plain else 0)
        odds = odds + FLOOR * (odds * self.area).sum()
        torch.div(odds, (odds * self.area).sum(), out=self.odds)
        torch.cumsum((self.odds * self.area).double(), dim=0, out=self.cdf)

    def all_rays(self, stride: int, chunk: int) -> Iterator[Rays]:
        """Rays through every `stride`th pixel of every `stride`th row of each view."""
        for view, size in enumerate(self.cameras.sizes.tolist()):
            x, y = (torch.arange(min(stride, n) // 2, n, stride, device=self.device) for n in size)
            for xy in torch.cartesian_prod(y, x).flip(1).split(chunk):
                yield self.space.rays(*self.cameras.rays(xy.new_full((1,), view), xy + 0.5))

    def _locate(
        self, tile: Tensor, u: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:  # u: [R, 2] in [0, 1)
        """The view, column and row, and index among all pixels, of a place in each tile."""
        view, xy = self.view[tile], self.corner[tile] + (u * self.extent[tile]).long()
        return view, xy, self.starts[view] + xy[:, 1] * self.cameras.sizes[view, 0] + xy[:, 0]

    def _error_of_nothing(self) -> Tensor:
        """Each tile's error under an empty model, from three of its pixels.

        It sends the first rays to the object. Were they mostly background, all density would die at once.
        """
        tiles = torch.arange(len(self.view), device=self.device)
        pixels = torch.stack([self.pixels[self._locate(tiles, u)[2]] for u in (0.17, 0.5, 0.83)]) / 255
        difference = (pixels[..., :3] - constant(self.space.background, self.device)) * pixels[..., 3:]
        return difference.square().mean(dim=(0, 2))
