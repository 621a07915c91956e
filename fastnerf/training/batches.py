"""Drawing training rays on the device. Pixels stay bytes, and rays are made for each batch."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastnerf.core import distributed
from fastnerf.core.space import Rays, constant
from fastnerf.models.recipe import Recipe
from fastnerf.scenes import Scene
from fastnerf.training.depth_prior import DepthPrior
from fastnerf_kernels.loss_torch import Targets

TILES_PER_RAY = 64  # so a tile's error is measured about every 64 steps
PERIOD = 16  # steps between changes of the odds
STOCK = 2**19  # most rays that are drawn at once
MEMORY = 0.7  # share of a tile's running error that outlasts each new ray
FLAT = 0.02  # contrast that every pixel counts as having, besides its own


class Batch(NamedTuple):
    rays: Rays
    jitter: Tensor  # [R] uniform in [0, 1)
    targets: Targets

    def tensors(self) -> list[Tensor]:
        return [*self.rays, self.jitter, *(x for x in self.targets if x is not None)]


class Batches:
    """Picks square tiles of the training images, and then a pixel in each."""

    def __init__(
        self, scene: Scene, size: int, recipe: Recipe, device: torch.device, prior: DepthPrior | None = None
    ) -> None:
        split = scene.splits["train"]
        self.space, self.size, self.recipe, self.device = scene.space, size, recipe, device
        self.prior = prior
        self.random_background = recipe.random_background and (
            scene.has_alpha or self.space.kind != "bounded"
        )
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
        self.stocked = -1  # the first step in the stock
        self.current: tuple[Tensor, Batch] | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by name."""
        return {"error": self.error, "recent": self.recent, "odds": self.odds, "cdf": self.cdf}

    def draw(self, count: int = 1, step: int = 0) -> Batch:
        """`count` batches, end to end. Every process draws the same ones, and keeps its own share."""
        u = torch.rand(
            count * self.size, 6 + 2 * self.recipe.candidates, dtype=torch.float64, device=self.device
        )
        u = u[distributed.rank() :: distributed.size()]
        tile = torch.searchsorted(self.cdf, u[:, 0] * self.cdf[-1], right=True).clamp_(max=len(self.cdf) - 1)
        view, xy, pixel, used = self._choose(tile, u[:, 1], u[:, 6:].unflatten(1, (-1, 2)))
        colour, alpha = (self.pixels[pixel] / 255).split([3, 1], dim=1)
        background = constant(self.space.background, self.device).expand_as(colour)
        background = (u[:, 3:6].float() if self.random_background else background).contiguous()
        odds = self.odds[tile]
        undone = odds**-self.recipe.fairness
        used = used * undone if self.mask is None else used * undone * self.mask[pixel]
        rgb = torch.lerp(background, colour, alpha)
        aimed = self.cameras.rays(view, xy + 0.5)
        rays, stops = self.space.rays(*aimed), None
        if self.prior:
            share = self.recipe.depth / (1 + step / max(self.recipe.depth_steps, 1))
            weight = (share * (self.error * self.area).sum()).clamp(min=self.recipe.least_depth) * alpha[:, 0]
            stops = self.prior.stops(view, (xy + 0.5) / self.cameras.sizes[view], aimed, rays, weight)
        targets = Targets(rgb, background, used, odds * undone, view.int(), tile.int(), stops)
        return Batch(rays, u[:, 2].float(), targets)

    def of_step(self, step: int, reseed: Callable[[int], object]) -> Batch:
        """Always in the same tensors, for a CUDA graph to read. Several steps' rays are drawn at once,
        after `reseed` with the first of them."""
        count = min(PERIOD, 2 ** max(int(math.log2(STOCK / self.size)), 0))
        if self.stocked != (first := step - step % count):
            reseed(first)
            drawn = self.draw(count, first).tensors()
            parts = [x.view(torch.float32).view(count, -1) for x in drawn]
            self.stock, self.stocked = torch.cat(parts, dim=1), first
            if self.current is None:
                row = torch.empty_like(self.stock[0])
                pieces = row.split([part.shape[1] for part in parts])
                fields = [piece.view(x.dtype).view(-1, *x.shape[1:]) for piece, x in zip(pieces, drawn)]
                self.current = row, Batch(Rays(*fields[:3]), fields[3], Targets(*fields[4:]))
        assert self.current
        self.current[0].copy_(self.stock[step - first])
        return self.current[1]

    def reweigh(self, early: bool) -> None:
        """Set the odds from the errors so far. Every recipe follows them while it is `early`."""
        if self.recipe.follow_error:
            distributed.average_([self.recent])
            errors, rays = (self.recent * distributed.size()).unbind(dim=1)
            errors = errors * self.odds**self.recipe.fairness  # they were weighted
            self.error.lerp_(errors / rays.clamp(min=1), 1 - MEMORY**rays)
        self.recent.zero_()
        follow_error = early or self.recipe.follow_error
        odds = (self.error + 1e-12).sqrt() if follow_error else torch.ones_like(self.error)
        odds = odds + self.recipe.least_odds * (odds * self.area).sum()
        torch.div(odds, (odds * self.area).sum(), out=self.odds)
        torch.cumsum((self.odds * self.area).double(), dim=0, out=self.cdf)

    def all_rays(self, stride: int, chunk: int) -> Iterator[Rays]:
        """Rays through every `stride`th pixel of every `stride`th row of each view."""
        for view, size in enumerate(self.cameras.sizes.tolist()):
            x, y = (torch.arange(min(stride, n) // 2, n, stride, device=self.device) for n in size)
            for xy in torch.cartesian_prod(y, x).flip(1).split(chunk):
                yield self.space.rays(*self.cameras.rays(xy.new_full((1,), view), xy + 0.5))

    def _choose(self, tile: Tensor, lot: Tensor, u: Tensor) -> tuple[Tensor, ...]:  # u: [R, candidates, 2]
        """`_locate`'s results for one of a few pixels in each tile, and the weight that keeps the draw fair.

        Errors gather on edges, so a pixel's odds are the root of its contrast with its neighbours.
        """
        view, xy, pixel = self._locate(tile[:, None], u)
        if u.shape[1] == 1:
            return view[:, 0], xy[:, 0], pixel[:, 0], torch.ones_like(lot, dtype=torch.float32)
        width = self.cameras.sizes[view, 0]
        near = torch.stack([pixel, pixel - 1, pixel + 1, pixel - width, pixel + width])
        rgba = self.pixels.index_select(0, near.clamp_(0, len(self.pixels) - 1).flatten()) / 255
        rgba[:, :3] *= rgba[:, 3:]
        rgba = rgba.view(*near.shape, 4)
        odds = ((rgba[1:] - rgba[0]).square().sum(dim=0).sum(dim=2).sqrt() + FLAT).sqrt()
        cdf = odds.cumsum(dim=1)
        chosen = (
            torch.arange(len(tile), device=self.device),
            (cdf[:, :-1] < lot[:, None] * cdf[:, -1:]).sum(dim=1),
        )
        return view[:, 0], xy[chosen], pixel[chosen], odds.mean(dim=1) / odds[chosen]

    def _locate(
        self, tile: Tensor, u: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:  # u: [..., 2] in [0, 1)
        """The view, column and row, and index among all pixels, of a place in each tile."""
        view, xy = self.view[tile], self.corner[tile] + (u * self.extent[tile]).long()
        return view, xy, self.starts[view] + xy[..., 1] * self.cameras.sizes[view, 0] + xy[..., 0]

    def _error_of_nothing(self) -> Tensor:
        """Each tile's error under an empty model, from three of its pixels.

        It sends the first rays to the object. Were they mostly background, all density would die at once.
        """
        tiles = torch.arange(len(self.view), device=self.device)
        pixels = torch.stack([self.pixels[self._locate(tiles, u)[2]] for u in (0.17, 0.5, 0.83)]) / 255
        difference = (pixels[..., :3] - constant(self.space.background, self.device)) * pixels[..., 3:]
        return difference.square().mean(dim=(0, 2))
