"""Which cells of space are worth sampling, and how far apart samples lie."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastnerf.core import distributed
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.nerf.recipes import FastRecipe
from fastnerf_kernels.nerf import occupancy_torch
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.render_torch import Options, Samples

LENGTH = 1024  # most samples a ray; the shortest step crosses the box's diagonal in as many
FIRST_LENGTH = 16  # likewise for the first, longest step
ENOUGH_RAYS = 24  # per square of the grid's side, to tell which cells none stops in
# A part is carved away once rays have found it empty in this many periods in a row; sooner if never full.
CREDIT, FIRST_CREDIT = 4, 3


class Occupancy(nn.Module):
    """A grid of recent optical depths, and a step length that follows a budget of samples a ray.

    Training starts with every cell occupied and a long step, which costs little and needs no alpha. As cells
    empty and surfaces turn opaque, rays use fewer samples, and the step shrinks to spend them again.

    Probes of the field decide which cells are occupied. Within those, training's own samples carve away the
    empty parts, at no cost in network evaluations.
    """

    grid: Tensor  # this and the next four are an `Evidence`
    stopped: Tensor
    rays: Tensor
    marks: Tensor
    spent: Tensor
    credit: Tensor  # [F, F, F] uint8, of each part
    occupied: Tensor  # [F, F, F] bool; updated in place, since a CUDA graph reads it
    box: Tensor
    step: Tensor

    def __init__(self, space: Space, recipe: FastRecipe, backend: Backend) -> None:
        super().__init__()
        self.space, self.recipe, self.backend = space, recipe, backend
        self.diagonal = math.dist(space.lower, space.upper)
        self.register_buffer("box", torch.tensor([space.lower, space.upper]).float(), persistent=False)
        self.register_buffer("step", torch.tensor(self.diagonal / FIRST_LENGTH))
        self.register_buffer("rays", torch.tensor(0))
        self.register_buffer("spent", torch.tensor([0, 0]))
        self.reset(recipe.grid, recipe.grid * recipe.split)

    def reset(self, cells: int, parts: int) -> None:
        """Make everything occupied, until its first probe."""
        self.register_buffer("grid", self.box.new_full((cells,) * 3, 1.1 * self.recipe.threshold))
        self.register_buffer("stopped", torch.zeros_like(self.grid))
        self.register_buffer("marks", self.box.new_zeros((parts,) * 3, dtype=torch.uint8))
        self.register_buffer("credit", torch.full_like(self.marks, FIRST_CREDIT))
        self.register_buffer("occupied", torch.ones_like(self.marks, dtype=torch.bool))

    def export(self) -> dict[str, Tensor]:
        """What rendering needs."""
        return {"bits": torch.from_numpy(np.packbits(self.occupied.cpu().numpy())), "step": self.step}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Take on a `state_dict()`, or what it takes to train on from an `export()`."""
        if "bits" in tensors:
            parts, bits = round((8 * len(tensors["bits"])) ** (1 / 3)), np.unpackbits(tensors["bits"].numpy())
            occupied = torch.from_numpy(bits).view(torch.bool).view(parts, parts, parts)
        else:  # format 2 kept a finer grid beside it, and format 1 in its place
            occupied = tensors.get("tight", tensors["occupied"])
        cells = len(tensors["grid"]) if "grid" in tensors else self.recipe.grid
        self.reset(cells, max(len(occupied), 2 * cells))
        self.step.copy_(tensors["step"])
        self.occupied.copy_(occupied if occupied.shape == self.occupied.shape else _doubled(occupied))
        self.credit.copy_(self.occupied).mul_(CREDIT)
        self.grid.copy_(self._by_cell(self.occupied).any(3).any(1).unflatten(2, (cells, -1)).any(3))
        if "marks" in tensors:
            self.load_state_dict(tensors)

    @property
    def options(self) -> Options:
        return Options(self.backend.dtype, tiling=self.backend.tiling)

    @property
    def width(self) -> float:
        """Of a cell."""
        return self.diagonal / math.sqrt(3) / len(self.grid)

    def march(self, rays: Rays, jitter: Tensor | None) -> Samples:
        """Samples in occupied cells. Where space is contracted, so are their intervals.

        Training's jitter hides a long step. Without jitter, such a step is halved, for up to 0.5 dB.
        """
        step = self.step
        if jitter is None:
            step = step.clamp(max=2 * self.diagonal / LENGTH).maximum(step / 2)
        grid = self.occupied, self.box, self.space.radius, self.space.near * self.space.scale
        t, delta, count = self.backend.op(occupancy_torch.march)(
            rays.origins, rays.directions, jitter, step, *grid, LENGTH
        )
        return Samples(*rays, t, delta[:, None].expand_as(t), count)

    def contains(self, points: Tensor) -> Tensor:  # [N, 3] contracted -> [N] bool
        inside = ((points >= self.box[0]) & (points <= self.box[1])).all(dim=1)
        return (
            inside & self.occupied.flatten()[occupancy_torch.cells_of(points, self.box, len(self.occupied))]
        )

    def observe(self, rays: Rays, t: Tensor, weights: Tensor, u: Tensor) -> None:  # u: [R] uniform in [0, 1)
        evidence = occupancy_torch.Evidence(self.grid, self.stopped, self.rays, self.marks, self.spent)
        observe_ = self.backend.op(occupancy_torch.observe_)
        observe_(
            evidence, *rays[:2], t, weights.detach(), u, self.step, self.box, self.space.radius, self.width
        )

    @torch.no_grad()
    def maintain(self, step: int, field: Callable[[], Field], budget: float) -> None:
        """Upkeep before each training step. `budget` is in samples a ray."""
        period, sweep = (8, 5) if step < 200 else (16, 11)  # sweeps share no factor with the grid's side
        if step % period == 0 and step >= 32:
            self.refresh(step // period, sweep, field())
            self.carve(step // period, sweep=11)
        if step % 8 == 0:
            self.adapt(budget)

    def refresh(self, turn: int, sweep: int, field: Field) -> None:
        """Probe one cell in `sweep`, empty ones too, so that what was pruned can come back."""
        cells = torch.arange(
            turn % sweep, self.grid.numel(), sweep, dtype=torch.int32, device=self.box.device
        )
        jitter = torch.rand(len(cells), 3, device=self.box.device)
        refresh_ = self.backend.op(occupancy_torch.refresh_)
        refresh_(self.grid, cells, jitter, field, self.box, self.width, self.recipe.decay, self.options)
        distributed.maximum_(self.grid)

    def carve(self, turn: int, sweep: int) -> None:
        """Settle the marks. One carved part in `sweep` is sampled all the same, so that it can come back."""
        marks = distributed.maximum_(self.marks)
        self.credit.clamp_(min=marks & occupancy_torch.SEEN).sub_(marks & occupancy_torch.SEEN)
        self.credit.clamp_(min=(marks & occupancy_torch.HIT).mul_(CREDIT // occupancy_torch.HIT))
        marks.zero_()
        self.occupied.copy_(self.credit)
        self.occupied.view(-1)[turn % sweep :: sweep] = True
        # Half the mean is below some cell, so the grid never empties.
        self._keep(self.grid >= (self.grid.mean() / 2).clamp(max=self.recipe.threshold))

    def adapt(self, budget: float) -> None:
        """Move the step toward the one that spends `budget` samples a ray."""
        spent = self.spent.float()
        distributed.average_([spent])
        self.spent.zero_()
        self.step.mul_((spent[0] / (budget * spent[1])).nan_to_num(1).sqrt().clamp(0.8, 1.1))
        self.step.clamp_(self.diagonal / LENGTH, self.diagonal / FIRST_LENGTH)

    def forget(self) -> None:
        self.stopped.zero_()
        self.rays.zero_()

    def finish(self) -> None:
        """Drop carved parts, and the cells that no ray has stopped in or beside since `forget`.

        Training never constrained the field there, and new views would see it as floaters.
        """
        size = len(self.grid)
        near = F.max_pool3d(distributed.maximum_(self.stopped)[None], 3, stride=1, padding=1)[0] > 0
        if self.rays * distributed.size() >= ENOUGH_RAYS * size**2 and near.any():
            margin = round(size * max(1 - self.recipe.culled, 0) / 2)
            inner = (slice(margin, size - margin),) * 3
            self._keep(F.pad(near[inner], (margin,) * 6, value=True))
            self.occupied.logical_and_(self.credit)

    def _by_cell(self, parts: Tensor) -> Tensor:  # [F, F, F] -> [G, F / G, G, F / G, F]
        return parts.unflatten(1, (len(self.grid), -1)).unflatten(0, (len(self.grid), -1))

    def _keep(self, cells: Tensor) -> None:  # [G, G, G] bool
        rows = cells.repeat_interleave(len(self.occupied) // len(cells), dim=2)
        self._by_cell(self.occupied).logical_and_(rows[:, None, :, None])


def _doubled(grid: Tensor) -> Tensor:
    return grid.repeat_interleave(2, 0).repeat_interleave(2, 1).repeat_interleave(2, 2)
