"""`--recipe fast`: one network, sampled only in occupied cells, with a smooth density and Shampoo."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.base import Group, Model, Pixels, Prediction, TrainingRays
from fastnerf.models.nerf import recipes
from fastnerf.models.nerf.network import Network, density_noise, step_memory
from fastnerf.models.nerf.occupancy import LENGTH, Occupancy
from fastnerf.models.nerf.sampling import between
from fastnerf.models.recipe import Recipe
from fastnerf_kernels.nerf import field_torch, layout, penalty_torch, render_torch

FIRST_NOISE = 0.3  # a network that starts near the identity trains as quickly as a residual one


class FastNerf(Model):
    recipe: recipes.FastRecipe
    strengths: Tensor  # of the two penalties
    blur: Tensor  # of view directions

    def __init__(self, config: Config, space: Space, backend: Backend, recipe: Recipe | None = None) -> None:
        super().__init__(config, space, backend, recipe)
        octaves = field_torch.Octaves(self.recipe.first_octave, self.recipe.octave_step)
        self.network = Network(config, space, True, math.log(self.recipe.first_density), octaves)
        self.network.pass_through(FIRST_NOISE)
        self.network.fade(self.recipe.fade)
        self.occupancy = Occupancy(space, self.recipe, backend)
        self.register_buffer("strengths", torch.zeros(2), persistent=False)
        self.register_buffer("blur", torch.zeros(()), persistent=False)
        self.chunk_rays = 131072 if backend.gpu else 4096
        limits = self.recipe.stop, self.recipe.cutoff, self.recipe.most_samples
        self.options = render_torch.Options(backend.dtype, *limits, False, backend.tiling)

    @classmethod
    def resolve(cls, config: Config, space: Space) -> recipes.FastRecipe:
        return recipes.fast(config, space)

    @classmethod
    def complete(cls, config: Config, space: Space, backend: Backend, image_size: int) -> Config:
        if config.steps is None and config.seconds is None:
            config = replace(config, seconds=170 if backend.gpu else 300)
        return replace(
            config, batch_rays=config.batch_rays or (4096 if backend.gpu else recipes.cpu_batch(config))
        )

    @classmethod
    def tilings(cls, backend: Backend) -> list[tuple[int, ...]]:
        return layout.Tiling.choices(backend.device)

    @classmethod
    def memory(cls, config: Config, space: Space, backend: Backend) -> int:
        return step_memory((config.batch_rays or 0) * LENGTH, backend)

    @torch.no_grad()
    def render(self, rays: Rays) -> Pixels:
        return Pixels(*self._render(self.occupancy.march(rays, None))[:3])

    def predict(self, rays: Rays, jitter: Tensor) -> Prediction:
        samples = self.occupancy.march(rays, jitter)
        if self.recipe.view_blur and self.training:
            # Blurred until the geometry has formed: colour by direction can paint a far wall at any depth.
            views = rays.views.addcmul(self.blur, torch.randn_like(rays.views))
            samples = samples._replace(views=F.normalize(views, dim=1))
        if self.training:
            samples = samples._replace(noise=density_noise(self.recipe.density_noise, samples.t))
        *pixels, weights = self._render(samples, weights=True)
        self.occupancy.observe(rays, samples.t, weights, jitter)
        if not (self.recipe.distortion or self.recipe.nearness):
            return Prediction([Pixels(*pixels)])
        near, penalty = self.space.near * self.space.scale, self.backend.op(penalty_torch.penalty)
        total = penalty(weights, samples.t, samples.delta[:, 0], rays.directions, near, self.strengths)
        return Prediction([Pixels(*pixels)], total)

    @torch.no_grad()
    def render_between(self, rays: Rays, first: Tensor, last: Tensor) -> Pixels:
        samples = self.occupancy.march(rays, None)
        return Pixels(*self._render(between(samples, first, last))[:3])

    def density(self, points: Tensor) -> Tensor:
        points = field_torch.contract(points, self.network.radius)
        inside, sigma = self.occupancy.contains(points), torch.zeros_like(points[:, 0])
        if inside.any():
            sigma[inside] = field_torch.density(self.network.field(), points[inside], self.backend.dtype)
        return sigma

    def groups(self) -> list[Group]:
        matrices = [weight for weight in self.network.weights.values() if weight.shape[1] > 4]
        heads = [weight for weight in self.network.weights.values() if weight.shape[1] <= 4]
        return [
            Group(matrices, self.recipe.rate, "shampoo", betas=(0.9, 0.97)),
            Group([*heads, *self.network.biases.values()], self.recipe.rate, betas=(0.9, 0.99), eps=1e-15),
        ]

    def rate(self, step: int, progress: float) -> float:
        warm_up, steady, fall = self.recipe.warm_up, self.recipe.steady, self.recipe.fall
        rising, falling = (step + 1) / max(warm_up, 1), (steady / (step + 1)) ** 0.5
        return min(rising, 1, falling) * min(1, (1 - progress) / max(fall, 1e-9))

    @torch.no_grad()
    def maintain(self, step: int, progress: float, training: TrainingRays) -> bool:
        if progress >= 1:
            self.occupancy.finish()
            return False
        recipe = self.recipe
        if recipe.distortion or recipe.nearness or recipe.view_blur:
            # Distortion waits for the geometry to form, or it would pull everything onto the cameras.
            formed = min(max(2 * (progress - 0.1), 0), 1)
            self.strengths[0].fill_(recipe.distortion * formed)
            self.strengths[1].fill_(recipe.nearness * (1 - 0.8 * formed))
            self.blur.fill_(recipe.view_blur * max(1 - 2 * formed, 0))
        self.occupancy.maintain(
            step, self.network.field, recipe.samples(step * (self.config.batch_rays or 0))
        )
        if progress < 0.5 and step % 8 == 0:
            self.occupancy.forget()
        return False

    def export(self) -> dict[str, Tensor]:
        grid = {f"occupancy.{name}": x for name, x in self.occupancy.export().items()}
        return self.network.state_dict(prefix="network.") | grid

    def restore(self, tensors: dict[str, Tensor]) -> None:
        network, grid = (
            {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
            for prefix in ("network.", "occupancy.")
        )
        self.network.load_state_dict(network)
        self.occupancy.restore(grid)

    def _render(self, samples: render_torch.Samples, weights: bool = False) -> render_torch.Rendered:
        render = self.backend.op(render_torch.render)
        return render(self.network.field(), samples, self.options._replace(weights=weights))
