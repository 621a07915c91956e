"""`--recipe fast`: one network, sampled only in occupied cells, with a smooth density and Muon."""

from dataclasses import replace

import torch
from torch import Tensor

from fastnerf.backend import Backend
from fastnerf.config import Config
from fastnerf.model import Group, Model, Pixels, Prediction
from fastnerf.nerf import occupancy
from fastnerf.nerf.network import Network, density_noise, step_memory
from fastnerf.nerf.occupancy import LENGTH, Occupancy
from fastnerf.space import Rays, Space
from fastnerf_kernels import field_torch, render_torch

STOP, CUTOFF = 1e-3, 1e-3
BUDGET = 8
RATE, ADAM = 6e-3, 6e-3
BIAS = -1.0
HOLD, WARM = 0.3, 20
DISTORTION = 0.0
PERIOD = 16
KNEE = 1000
WD = 0.0
BETA = 0.9
SMOOTH = True
RULE = "muon"


class FastNerf(Model):
    def __init__(self, config: Config, space: Space, backend: Backend) -> None:
        super().__init__(config, space, backend)
        self.network = Network(config, space, SMOOTH, BIAS)
        size, budget = (128, 48) if backend.gpu else (occupancy.SIZE, BUDGET)
        self.occupancy = Occupancy(space, self.network.radius, size, budget)
        self.chunk_rays = 65536 if backend.gpu else 4096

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
        samples = render_torch.Samples(*rays, *self.occupancy.march(rays, 0.5, self.backend))
        return Pixels(*self._render(samples)[:3])

    def predict(self, rays: Rays, jitter: Tensor) -> Prediction:
        t, delta, count = self.occupancy.march(rays, jitter, self.backend)
        result = self._render(render_torch.Samples(*rays, t, delta, count, density_noise(self.space, t)))
        self.occupancy.observe(rays, t, result.weights)
        penalty = DISTORTION * distortion(result.weights, delta) if DISTORTION else 0.0
        return Prediction([Pixels(*result[:3])], penalty)

    def density(self, points: Tensor) -> Tensor:
        points = field_torch.contract(points, self.network.radius)
        inside, sigma = self.occupancy.contains(points), torch.zeros_like(points[:, 0])
        if inside.any():
            sigma[inside] = field_torch.density(self.network.field(), points[inside], self.backend.dtype)
        return sigma

    def groups(self) -> list[Group]:
        matrices = [weight for weight in self.network.weights.values() if weight.shape[1] > 4]
        others = [weight for weight in self.network.weights.values() if weight.shape[1] <= 4]
        return [
            Group(matrices, RATE, RULE, betas=(BETA, 0.99), eps=1e-15, decay=WD),
            Group([*others, *self.network.biases.values()], ADAM, betas=(0.9, 0.99), eps=1e-15),
        ]

    def rate(self, step: int, progress: float) -> float:
        return min((step + 1) / WARM, 1, (KNEE / (step + 1)) ** 0.5) * min(1, (1 - progress) / (1 - HOLD))

    @torch.no_grad()
    def maintain(self, step: int, progress: float) -> None:
        if step and progress < 1:
            period, sweep = (8, 5) if step < 200 else (PERIOD, 11)
            if step % period == 0 and step >= 32:
                self.occupancy.refresh(step // period, sweep, self.network.field(), self.backend)
            if step % 8 == 0:
                self.occupancy.adapt()

    def export(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.state_dict().items() if name != "occupancy.grid"}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        # The grid's size follows the device that trained it.
        self.occupancy.occupied = tensors["occupancy.occupied"].to(self.occupancy.box.device)
        self.occupancy.grid = self.occupancy.occupied.float()
        self.load_state_dict({"occupancy.grid": self.occupancy.grid} | tensors)

    def _render(self, samples: render_torch.Samples) -> render_torch.Rendered:
        return self.backend.op(render_torch.render)(
            self.network.field(), samples, STOP, CUTOFF, self.backend.dtype
        )


def distortion(weights: Tensor, delta: Tensor) -> Tensor:  # [R, S] each
    """Mean distance between two places where a ray may stop (Mip-NeRF 360, eq. 15), over occupied cells."""
    before = weights.cumsum(dim=1)
    return (2 * before * (before[:, -1:] - before) * delta).sum() / len(weights)
