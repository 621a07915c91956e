"""`--recipe paper`: the release's model and sampling, with the text's schedule."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import INNER, Rays, Space
from fastnerf.models.base import Group, Model, Pixels, Prediction
from fastnerf.models.nerf import recipes
from fastnerf.models.nerf.network import Network, density_noise, step_memory
from fastnerf.models.nerf.sampling import between, resample, stratify
from fastnerf.models.recipe import Recipe
from fastnerf_kernels.nerf import field_torch, layout, render_torch
from fastnerf_kernels.nerf.occupancy_torch import distance


class PaperNerf(Model):
    recipe: recipes.NerfRecipe

    def __init__(self, config: Config, space: Space, backend: Backend, recipe: Recipe | None = None) -> None:
        super().__init__(config, space, backend, recipe)
        count = 2 if config.fine_samples else 1
        self.networks = nn.ModuleList(
            Network(config, space, False, self.recipe.first_density) for _ in range(count)
        )
        self.chunk_rays = (2**23 if backend.gpu else 2**19) // (config.coarse_samples + config.fine_samples)

    @classmethod
    def resolve(cls, config: Config, space: Space) -> recipes.NerfRecipe:
        return recipes.paper(space)

    @classmethod
    def complete(cls, config: Config, space: Space, backend: Backend, image_size: int) -> Config:
        if config.steps is None and config.seconds is None:
            config = replace(config, steps=200_000) if backend.gpu else replace(config, seconds=300)
        return replace(config, batch_rays=config.batch_rays or (4096 if backend.gpu else 128))

    @classmethod
    def tilings(cls, backend: Backend) -> list[tuple[int, ...]]:
        return layout.Tiling.choices(backend.device)

    @classmethod
    def memory(cls, config: Config, space: Space, backend: Backend) -> int:
        return step_memory(
            (config.batch_rays or 0) * (2 * config.coarse_samples + config.fine_samples), backend
        )

    @torch.no_grad()
    def render(self, rays: Rays) -> Pixels:
        return self.passes(rays, random=False)[-1]

    @torch.no_grad()
    def render_between(self, rays: Rays, first: Tensor, last: Tensor) -> Pixels:
        return self.passes(rays, random=False, span=(first, last))[-1]

    def predict(self, rays: Rays, jitter: Tensor) -> Prediction:
        return Prediction(self.passes(rays, random=True))

    def passes(self, rays: Rays, random: bool, span: tuple[Tensor, ...] = ()) -> list[Pixels]:
        """The coarse pixels and, with two networks, the fine ones."""
        shape, device = (len(rays.origins), self.config.coarse_samples), rays.origins.device
        t = self._depths(rays, torch.linspace(0, 1, shape[1], device=device).expand(shape))
        if random:
            t = stratify(t, torch.rand_like(t))
        results = [self._pass(0, rays, t, random, span)]
        if count := self.config.fine_samples:
            shape = (len(t), count)
            u = torch.rand(shape, device=device) if random else torch.linspace(0, 1, count, device=device)
            t = (
                torch.cat([t, resample(t, results[0].weights.detach(), u.expand(shape))], dim=1)
                .sort(dim=1)
                .values
            )
            results.append(self._pass(1, rays, t, random, span))
        return [Pixels(*result[:3]) for result in results]

    def density(self, points: Tensor) -> Tensor:
        field = self.network.field()
        return field_torch.density(field, field_torch.contract(points, field.radius), self.backend.dtype)

    def groups(self) -> list[Group]:
        return [Group(list(self.parameters()), self.recipe.rate, eps=1e-7)]

    def rate(self, step: int, progress: float) -> float:
        return 0.1**progress

    @property
    def network(self) -> Network:
        """The one that makes the picture."""
        return self._network(-1)

    def _network(self, index: int) -> Network:
        network = self.networks[index]
        assert isinstance(network, Network)
        return network

    def _depths(self, rays: Rays, u: Tensor) -> Tensor:  # u: [R, S] from 0 to 1
        if self.space.kind == "unbounded":
            first, last = (x[:, None] for x in self.space.span(rays))
            tail = INNER / rays.directions.norm(dim=1, keepdim=True).clamp(min=1e-20)
            return distance(torch.lerp(first, last + tail, u), last, tail)
        near, far = (0, 1) if self.space.kind == "forward" else (self.space.near, self.space.far)
        return near * (1 - u) + far * u

    def _pass(
        self, index: int, rays: Rays, t: Tensor, random: bool, span: tuple[Tensor, ...]
    ) -> render_torch.Rendered:
        delta = F.pad(t.diff(dim=1), (0, 1), value=1e10) * rays.directions.norm(dim=1, keepdim=True)
        count = torch.full((len(t),), t.shape[1], dtype=torch.int32, device=t.device)
        noise = density_noise(self.recipe.density_noise, t) if random else None
        samples = render_torch.Samples(*rays, t, delta, count, noise)
        samples = between(samples, *span) if span else samples
        render = self.backend.op(render_torch.render)
        weights = index + 1 < len(self.networks)
        options = render_torch.Options(
            self.backend.dtype, self.recipe.stop, self.recipe.cutoff, None, weights, self.backend.tiling
        )
        return render(self._network(index).field(), samples, options)
