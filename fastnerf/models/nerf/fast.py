"""`--recipe fast`: one network, sampled only in occupied cells, with a smooth density and Muon.

docs/performance.md has the comparisons behind the constants.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.base import Group, Model, Pixels, Prediction, TrainingRays
from fastnerf.models.nerf.network import Network, density_noise, step_memory
from fastnerf.models.nerf.occupancy import LENGTH, Occupancy
from fastnerf.models.nerf.sampling import between
from fastnerf_kernels.nerf import field_torch, layout, penalty_torch, render_torch

RATE = 6e-3
STOP = 5e-3  # transmittance at which a ray ends
CUTOFF = 0.1  # of the mean sample's gradient, below which one is dropped
MOST = 64  # samples a ray that the budget grows to
DISTORTION, NEARNESS = 3e-3, 3e-3  # weights of the penalties on photographs' geometry


class FastNerf(Model):
    strengths: Tensor  # of the two penalties
    blur: Tensor  # of view directions

    def __init__(self, config: Config, space: Space, backend: Backend) -> None:
        super().__init__(config, space, backend)
        self.network = Network(config, space, smooth=True, density_bias=-1.0)
        self.occupancy = Occupancy(space, 128 if backend.gpu else 64, backend)
        self.register_buffer("strengths", torch.zeros(2), persistent=False)
        self.register_buffer("blur", torch.zeros(()), persistent=False)
        self.chunk_rays = 131072 if backend.gpu else 4096
        self.options = render_torch.Options(backend.dtype, STOP, CUTOFF, MOST, False, backend.tiling)

    @classmethod
    def complete(cls, config: Config, space: Space, backend: Backend, image_size: int) -> Config:
        if config.steps is None and config.seconds is None:
            config = replace(config, seconds=170 if backend.gpu else 300)
        return replace(config, batch_rays=config.batch_rays or (4096 if backend.gpu else 512))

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
        if self.space.kind == "unbounded" and self.training:
            # Blurred until the geometry has formed: colour by direction can paint a far wall at any depth.
            views = rays.views.addcmul(self.blur, torch.randn_like(rays.views))
            samples = samples._replace(views=F.normalize(views, dim=1))
        if self.training:
            samples = samples._replace(noise=density_noise(self.space, samples.t))
        *pixels, weights = self._render(samples, weights=True)
        self.occupancy.observe(rays, samples.t, weights, jitter)
        if self.space.kind == "bounded":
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
            Group(matrices, RATE, "muon", betas=(0.9, 0.99), eps=1e-15),
            Group([*heads, *self.network.biases.values()], RATE, betas=(0.9, 0.99), eps=1e-15),
        ]

    def rate(self, step: int, progress: float) -> float:
        # Falling as 1 / √step keeps the weights of a long run from wandering out of fp16's range.
        return min((step + 1) / 20, 1, (1000 / (step + 1)) ** 0.5) * min(1, (1 - progress) / 0.7)

    @torch.no_grad()
    def maintain(self, step: int, progress: float, training: TrainingRays) -> bool:
        if progress >= 1:
            self.occupancy.finish(self.network.field())
            return False
        if self.space.kind != "bounded":
            # Distortion waits for the geometry to form, or it would pull everything onto the cameras.
            formed = min(max(2 * (progress - 0.1), 0), 1)
            self.strengths[0].fill_(DISTORTION * formed)
            self.strengths[1].fill_(NEARNESS * (1 - 0.8 * formed) * (self.space.kind == "unbounded"))
            self.blur.fill_(max(2 - 4 * formed, 0))
        # More rays are worth more than finer steps at first, and less as the picture sharpens.
        rays = step * (self.config.batch_rays or 0)
        self.occupancy.maintain(step, self.network.field, min(8 * max(rays / 2_000_000, 1) ** 0.4, MOST))
        if progress < 0.5 and step % 8 == 0:
            self.occupancy.forget()
        return False

    def export(self) -> dict[str, Tensor]:
        grid = {"occupancy.occupied": self.occupancy.finest, "occupancy.step": self.occupancy.step}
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
