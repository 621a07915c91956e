"""Which cells of space are worth sampling, and how far apart samples lie."""

import math

import torch
from torch import Tensor, nn

from fastnerf import distributed
from fastnerf.backend import Backend
from fastnerf.space import Rays, Space
from fastnerf_kernels import occupancy_torch
from fastnerf_kernels.field_torch import Field, contract

LENGTH = 1024  # most samples a ray
THRESHOLD = 0.02  # optical depth across a cell
DECAY = 0.6
FIRST = 1.1
SIZE = 64
MINSTEP = 1024


class Occupancy(nn.Module):
    """A grid of recent optical depths, and a step length that follows a budget of samples a ray.

    Training starts with every cell occupied and a long step, which costs little and needs no alpha. As cells
    empty and surfaces turn opaque, rays use fewer samples, and the step shrinks to spend them again.
    """

    grid: Tensor
    occupied: Tensor
    box: Tensor
    step: Tensor
    spent: Tensor

    def __init__(self, space: Space, radius: float, size: int, budget: int) -> None:
        super().__init__()
        self.space, self.radius, self.budget = space, radius, budget
        self.diagonal = math.dist(space.lower, space.upper)
        self.register_buffer("grid", torch.full((size,) * 3, FIRST * THRESHOLD))
        self.register_buffer("occupied", torch.ones((size,) * 3, dtype=torch.bool))
        self.register_buffer("box", torch.tensor([space.lower, space.upper]), persistent=False)
        self.register_buffer("step", torch.tensor(self.diagonal / 2 / budget))
        self.register_buffer("spent", torch.tensor(float(budget)))  # running mean of samples a ray

    def march(self, rays: Rays, jitter: Tensor | float, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
        """Samples in occupied cells: `t`, `delta` and `count`. Beyond the inner cube, `delta` is contracted."""
        first, last = self.space.span(rays)
        norm = rays.directions.norm(dim=1).clamp(min=1e-20)
        tail = self.radius / norm
        spacing = torch.maximum(self.step / norm, (last + tail - first) / LENGTH)
        spans = torch.stack([first + jitter * spacing, spacing, last, tail], dim=1)
        march = backend.op(occupancy_torch.march)
        t, count = march(rays.origins, rays.directions, spans, self.occupied, self.box, self.radius, LENGTH)
        return t, (spacing * norm)[:, None].expand_as(t), count

    def contains(self, points: Tensor) -> Tensor:  # [N, 3] contracted -> [N] bool
        inside = ((points >= self.box[0]) & (points <= self.box[1])).all(dim=1)
        return inside & self.occupied.flatten()[occupancy_torch.cells_of(points, self.box, len(self.grid))]

    @torch.no_grad()
    def observe(self, rays: Rays, t: Tensor, weights: Tensor) -> None:
        """Keep the cell where each training ray mostly stopped: random probes miss thin parts."""
        weight, index = weights.max(dim=1, keepdim=True)
        points = contract(rays.origins + t.gather(1, index) * rays.directions, self.radius)
        cells = occupancy_torch.cells_of(points, self.box, len(self.grid))
        share = (self.width / self.step).clamp(max=1)
        self.grid.view(-1).scatter_reduce_(0, cells.long(), weight[:, 0].nan_to_num(0) * share, "amax")
        self.spent.lerp_((weights > 0).sum() / len(weights), 0.2)

    @property
    def width(self) -> float:
        return self.diagonal / math.sqrt(3) / len(self.grid)

    def refresh(self, turn: int, sweep: int, field: Field, backend: Backend) -> None:
        """Probe a share of the cells, empty ones too, so that what was pruned can come back."""
        cells = torch.arange(turn % sweep, self.grid.numel(), sweep, dtype=torch.int32, device=backend.device)
        jitter = torch.rand(len(cells), 3, device=backend.device)
        refresh_ = backend.op(occupancy_torch.refresh_)
        refresh_(self.grid, cells, jitter, field, self.box, self.width, DECAY, backend.dtype)
        distributed.maximum_(self.grid)
        # Half the mean is below some cell, so the grid never empties.
        torch.ge(self.grid, (self.grid.mean() / 2).clamp(max=THRESHOLD), out=self.occupied)

    def adapt(self) -> None:
        distributed.average_([self.spent])
        self.step.mul_((self.spent / self.budget).sqrt().clamp(0.8, 1.1))
        self.step.clamp_(self.diagonal / MINSTEP, self.diagonal / 2 / self.budget)
