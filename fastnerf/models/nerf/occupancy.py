"""Which cells of space are worth sampling, and how far apart samples lie."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastnerf.core import distributed
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf_kernels.nerf import occupancy_torch
from fastnerf_kernels.nerf.field_torch import Field, contract

LENGTH = 1024  # most samples a ray; the shortest step crosses the box's diagonal in as many
FIRST_LENGTH = 16  # likewise for the first, longest step
THRESHOLD = 0.02  # optical depth across a cell, below which it is empty
DECAY = 0.6  # of a cell's value at each probe; an opaque cell outlasts seven probes that miss its content
WITNESSES = 24  # rays, per square of the grid's side, that are enough to tell which cells none stops in


class Occupancy(nn.Module):
    """A grid of recent optical depths, and a step length that follows a budget of samples a ray.

    Training starts with every cell occupied and a long step, which costs little and needs no alpha. As cells
    empty and surfaces turn opaque, rays use fewer samples, and the step shrinks to spend them again.
    """

    grid: Tensor  # [G, G, G]
    occupied: Tensor  # [G, G, G] bool; twice as fine after `tighten`
    stopped: Tensor  # [G, G, G] the largest weight at which a training ray has stopped in each cell
    witnesses: Tensor  # the rays behind `stopped`
    box: Tensor
    step: Tensor
    spent: Tensor  # running mean of samples a ray

    def __init__(self, space: Space, radius: float, size: int) -> None:
        super().__init__()
        self.space, self.radius, self.diagonal = space, radius, math.dist(space.lower, space.upper)
        self.register_buffer("box", torch.tensor([space.lower, space.upper]).float(), persistent=False)
        self.register_buffer("step", torch.tensor(self.diagonal / FIRST_LENGTH))
        self.register_buffer("spent", torch.tensor(FIRST_LENGTH / 2))
        self.register_buffer("witnesses", torch.tensor(0))
        self.reset(size)

    def reset(self, size: int) -> None:
        """Make every cell occupied, until its first probe."""
        self.register_buffer("grid", self.box.new_full((size,) * 3, 1.1 * THRESHOLD))
        self.register_buffer("occupied", self.grid > 0)
        self.register_buffer("stopped", torch.zeros_like(self.grid))

    @property
    def width(self) -> float:
        """Of a cell."""
        return self.diagonal / math.sqrt(3) / len(self.grid)

    def march(self, rays: Rays, jitter: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
        """Samples in occupied cells: `t`, `delta` (a contracted length, where space is) and `count`.

        Training's jitter hides a long step. Without jitter, such a step is halved, for up to 0.5 dB.
        """
        step = self.step
        if jitter is None:
            step = step.clamp(max=2 * self.diagonal / LENGTH).maximum(step / 2)
        first, last = self.space.span(rays)
        norm = rays.directions.norm(dim=1).clamp(min=1e-20)
        tail = self.radius / norm
        spacing = torch.maximum(step / norm, (last + tail - first) / LENGTH)
        spans = torch.stack(
            [first + spacing * (0.5 if jitter is None else jitter), spacing, last, tail], dim=1
        )
        march = backend.op(occupancy_torch.march)
        t, count = march(rays.origins, rays.directions, spans, self.occupied, self.box, self.radius, LENGTH)
        return t, (spacing * norm)[:, None].expand_as(t), count

    def contains(self, points: Tensor) -> Tensor:  # [N, 3] contracted -> [N] bool
        inside = ((points >= self.box[0]) & (points <= self.box[1])).all(dim=1)
        return (
            inside & self.occupied.flatten()[occupancy_torch.cells_of(points, self.box, len(self.occupied))]
        )

    @torch.no_grad()
    def observe(self, rays: Rays, t: Tensor, weights: Tensor, u: Tensor) -> None:  # u: [R] uniform in [0, 1)
        """Draw where each training ray stops, and keep that cell: random probes miss thin parts."""
        cdf = weights.cumsum(dim=1)
        index = torch.searchsorted(cdf, u[:, None] * cdf[:, -1:]).clamp(max=t.shape[1] - 1)
        points = contract(rays.origins + t.gather(1, index) * rays.directions, self.radius)
        cells = occupancy_torch.cells_of(points, self.box, len(self.grid)).long()
        weight = weights.gather(1, index)[:, 0].nan_to_num(0)
        self.grid.view(-1).scatter_reduce_(0, cells, weight * (self.width / self.step).clamp(max=1), "amax")
        self.stopped.view(-1).scatter_reduce_(0, cells, weight, "amax")
        self.witnesses += len(weights) * distributed.size()
        self.spent.lerp_((weights > 0).sum() / len(weights), 0.2)

    def refresh(self, turn: int, sweep: int, field: Field, backend: Backend) -> None:
        """Probe one cell in `sweep`, empty ones too, so that what was pruned can come back."""
        cells = torch.arange(turn % sweep, self.grid.numel(), sweep, dtype=torch.int32, device=backend.device)
        jitter = torch.rand(len(cells), 3, device=backend.device)
        refresh_ = backend.op(occupancy_torch.refresh_)
        refresh_(self.grid, cells, jitter, field, self.box, self.width, DECAY, backend.dtype)
        distributed.maximum_(self.grid)
        # Half the mean is below some cell, so the grid never empties.
        self._occupy(self.grid >= (self.grid.mean() / 2).clamp(max=THRESHOLD))

    def adapt(self, budget: float) -> None:
        """Move the step toward the one that spends `budget` samples a ray."""
        distributed.average_([self.spent])
        self.step.mul_((self.spent / budget).sqrt().clamp(0.8, 1.1))
        self.step.clamp_(self.diagonal / LENGTH, self.diagonal / FIRST_LENGTH)

    def forget(self) -> None:
        self.stopped.zero_()
        self.witnesses.zero_()

    def finish(self, field: Field, backend: Backend) -> None:
        """Drop cells that no ray has stopped in or beside since `forget`.

        Training never constrained the field there, and new views would see it as floaters. The distance
        behind photographs stays, since a guess there looks better than a hole.
        """
        size = len(self.grid)
        near = F.max_pool3d(distributed.maximum_(self.stopped)[None], 3, stride=1, padding=1)[0] > 0
        enough = self.witnesses >= WITNESSES * size**2 and near.any()
        if enough and self.space.kind != "forward" and self.occupied.shape == near.shape:
            inner = (slice(size // 8, size - size // 8) if self.radius else slice(None),) * 3
            self.occupied[inner] &= near[inner]
            # After training on a shorter step, parts may be thinner than the probes are apart.
            if self.space.kind == "bounded" and not backend.gpu and self.step > self.width / 6:
                self.tighten(field, backend)

    def tighten(self, field: Field, backend: Backend) -> None:
        """Halve the cells and drop the empty halves. A CPU's coarse grid then renders 1.5 times as fast."""
        grid = F.interpolate(self.occupied[None, None].float(), scale_factor=2)[0, 0]
        cells, refresh_ = grid.flatten().nonzero()[:, 0].int(), backend.op(occupancy_torch.refresh_)
        grid.zero_()
        for probe in grid.new_tensor([[1, 1, 1], [3, 3, 1], [3, 1, 3], [1, 3, 3]]) / 4:
            refresh_(
                grid, cells, probe.expand(len(cells), 3), field, self.box, self.width, 1.0, backend.dtype
            )
        if (grid > THRESHOLD).any():
            self._occupy(grid > THRESHOLD)

    def _occupy(self, occupied: Tensor) -> None:
        """In place where it can be, since a CUDA graph reads the tensor."""
        self.occupied = self.occupied.copy_(occupied) if occupied.shape == self.occupied.shape else occupied
