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
from fastnerf.models.base import Group, Model, Pixels, Prediction
from fastnerf.models.nerf.network import Network, density_noise, step_memory
from fastnerf.models.nerf.occupancy import LENGTH, Occupancy
from fastnerf.models.nerf.sampling import between
from fastnerf_kernels.nerf import field_torch, render_torch

RATE = 6e-3
STOP = 5e-3  # transmittance at which a ray ends
DISTORTION, NEARNESS = 3e-3, 3e-3  # weights of the penalties on photographs' geometry


class FastNerf(Model):
    maturity: Tensor  # from 0 to 1, over the middle of training

    def __init__(self, config: Config, space: Space, backend: Backend) -> None:
        super().__init__(config, space, backend)
        self.network = Network(config, space, smooth=True, density_bias=-1.0)
        self.occupancy = Occupancy(space, self.network.radius, size=128 if backend.gpu else 64)
        self.register_buffer("maturity", torch.zeros(()), persistent=False)
        self.chunk_rays = 65536 if backend.gpu else 4096
        self.cutoff = 2e-3 if backend.gpu else 1e-2  # a tenth of one sample's share, at the usual budget

    @classmethod
    def complete(cls, config: Config, space: Space, backend: Backend, image_size: int) -> Config:
        if config.steps is None and config.seconds is None:
            config = replace(config, seconds=170 if backend.gpu else 300)
        return replace(config, batch_rays=config.batch_rays or (4096 if backend.gpu else 512))

    @classmethod
    def memory(cls, config: Config, space: Space, backend: Backend) -> int:
        return step_memory((config.batch_rays or 0) * LENGTH, backend)

    @torch.no_grad()
    def render(self, rays: Rays) -> Pixels:
        samples = render_torch.Samples(*rays, *self.occupancy.march(rays, None, self.backend))
        return Pixels(*self._render(samples)[:3])

    def predict(self, rays: Rays, jitter: Tensor) -> Prediction:
        t, delta, count = self.occupancy.march(rays, jitter, self.backend)
        if self.space.kind == "unbounded" and self.training:
            # Blurred until the geometry has formed: colour by direction can paint a far wall at any depth.
            blur = (2 - 4 * self.maturity).clamp(min=0) * torch.randn_like(rays.views)
            rays = rays._replace(views=F.normalize(rays.views + blur, dim=1))
        noise = density_noise(self.space, t) if self.training else None
        *pixels, weights = self._render(render_torch.Samples(*rays, t, delta, count, noise))
        self.occupancy.observe(rays, t, weights, jitter)
        penalty: Tensor | float = 0.0
        if self.space.kind != "bounded":
            # From the first step, it would pull everything onto the cameras.
            penalty = DISTORTION * self.maturity * distortion(weights, delta)
        if self.space.kind == "unbounded":
            first = self.space.span(rays)[0][:, None]
            penalty = penalty + NEARNESS * (1 - 0.8 * self.maturity) * nearness(weights, t / first)
        return Prediction([Pixels(*pixels)], penalty)

    @torch.no_grad()
    def render_between(self, rays: Rays, first: Tensor, last: Tensor) -> Pixels:
        samples = render_torch.Samples(*rays, *self.occupancy.march(rays, None, self.backend))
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
    def maintain(self, step: int, progress: float) -> bool:
        if progress >= 1:
            self.occupancy.finish(self.network.field(), self.backend)
            return False
        self.maturity.fill_(min(max(2 * (progress - 0.1), 0), 1))
        period, sweep = (8, 5) if step < 200 else (16, 11)  # sweeps share no factor with the grid's side
        if step % period == 0 and step >= 32:
            self.occupancy.refresh(step // period, sweep, self.network.field(), self.backend)
        if step % 8 == 0:
            # More rays are worth more than finer steps at first, and less as the picture sharpens.
            rays = step * (self.config.batch_rays or 0)
            self.occupancy.adapt(budget=min(8 * max(rays / 2_000_000, 1) ** 0.4, 64))
            if progress < 0.5:
                self.occupancy.forget()
        return False

    def export(self) -> dict[str, Tensor]:
        kept = ("network.", "occupancy.occupied", "occupancy.step")
        return {name: tensor for name, tensor in self.state_dict().items() if name.startswith(kept)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        occupied = tensors["occupancy.occupied"]
        self.occupancy.reset(len(tensors.get("occupancy.grid", occupied)))  # as on the device that trained it
        self.occupancy.occupied = self.occupancy.occupied.new_empty(occupied.shape)
        exported = self.export()
        training = {name: x for name, x in self.state_dict().items() if name not in exported}
        self.load_state_dict(training | tensors)

    def _render(self, samples: render_torch.Samples) -> render_torch.Rendered:
        render = self.backend.op(render_torch.render)
        return render(self.network.field(), samples, STOP, self.cutoff, self.backend.dtype)


def distortion(weights: Tensor, delta: Tensor) -> Tensor:  # [R, S] each
    """Mean distance between two places where a ray may stop (Mip-NeRF 360, eq. 15), over occupied cells."""
    before = weights.cumsum(dim=1)
    return (2 * before * (before[:, -1:] - before) * delta).sum() / len(weights)


def nearness(weights: Tensor, distance: Tensor) -> Tensor:  # [R, S] each; distance over the nearest allowed
    """Mean inverse square distance at which rays stop. Keeps what few cameras see off their lenses."""
    return (weights / distance.nan_to_num(1).clamp(min=1).square()).sum() / len(weights)
