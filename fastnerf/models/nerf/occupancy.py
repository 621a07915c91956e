"""Which cells of space are worth sampling, and how far apart samples lie."""

import math
from collections.abc import Callable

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


class Occupancy(nn.Module):
    """A grid of recent optical depths, and a step length that follows a budget of samples a ray.

    Training starts with every cell occupied and a long step, which costs little and needs no alpha. As cells
    empty and surfaces turn opaque, rays use fewer samples, and the step shrinks to spend them again.
    """

    grid: Tensor  # this and the next three are an `Evidence`
    stopped: Tensor
    rays: Tensor
    spent: Tensor
    occupied: Tensor  # [G, G, G] bool; updated in place, since a CUDA graph reads it
    tight: Tensor | None  # the same but twice as fine, for rendering once training has finished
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
        self.reset(recipe.grid)

    def reset(self, size: int) -> None:
        """Make every cell occupied, until its first probe."""
        self.register_buffer("grid", self.box.new_full((size,) * 3, 1.1 * self.recipe.threshold))
        self.register_buffer("occupied", self.grid > 0)
        self.register_buffer("stopped", torch.zeros_like(self.grid))
        self.register_buffer("tight", None)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Take on a `state_dict()`, or only `finest` (as "occupied") and the step."""
        tensors = dict(tensors)
        self.reset(len(tensors.get("grid", tensors["occupied"])))
        if "witnesses" in tensors:  # format 1, where `spent` was a running mean
            tensors |= {"rays": tensors.pop("witnesses"), "spent": self.spent}
            if len(tight := tensors["occupied"]) > len(self.grid):
                tensors |= {"tight": tight, "occupied": F.max_pool3d(tight[None].float(), 2)[0] > 0}
        if "tight" in tensors:
            self.tight = self.occupied.new_empty((2 * len(self.grid),) * 3)
        self.load_state_dict(self.state_dict() | {"step": tensors["step"]} | tensors)

    @property
    def finest(self) -> Tensor:
        return self.occupied if self.tight is None else self.tight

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
        grid = self.finest, self.box, self.space.radius, self.space.near * self.space.scale
        t, delta, count = self.backend.op(occupancy_torch.march)(
            rays.origins, rays.directions, jitter, step, *grid, LENGTH
        )
        return Samples(*rays, t, delta[:, None].expand_as(t), count)

    def contains(self, points: Tensor) -> Tensor:  # [N, 3] contracted -> [N] bool
        inside = ((points >= self.box[0]) & (points <= self.box[1])).all(dim=1)
        return inside & self.finest.flatten()[occupancy_torch.cells_of(points, self.box, len(self.finest))]

    def observe(self, rays: Rays, t: Tensor, weights: Tensor, u: Tensor) -> None:  # u: [R] uniform in [0, 1)
        evidence = occupancy_torch.Evidence(self.grid, self.stopped, self.rays, self.spent)
        observe_ = self.backend.op(occupancy_torch.observe_)
        observe_(
            evidence, *rays[:2], t, weights.detach(), u, self.step, self.box, self.space.radius, self.width
        )

    @torch.no_grad()
    def maintain(self, step: int, field: Callable[[], Field], budget: float) -> None:
        """Upkeep before each training step. `budget` is in samples a ray."""
        if self.tight is not None:
            self.tight = None
        period, sweep = (8, 5) if step < 200 else (16, 11)  # sweeps share no factor with the grid's side
        if step % period == 0 and step >= 32:
            self.refresh(step // period, sweep, field())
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
        # Half the mean is below some cell, so the grid never empties.
        torch.ge(self.grid, (self.grid.mean() / 2).clamp(max=self.recipe.threshold), out=self.occupied)

    def adapt(self, budget: float) -> None:
        """Move the step toward the one that spends `budget` samples a ray."""
        spent = self.spent.float()
        distributed.average_([spent])
        self.spent.zero_()
        self.step.mul_((spent[0] / (budget * spent[1])).nan_to_num(1).sqrt().clamp(0.8, 1.1))
        self.step.clamp_(self.diagonal / LENGTH, self.diagonal / FIRST_LENGTH)

    def adopt_finest(self) -> None:
        """Become what a model file holds, ready to train on: `finest`, with optical depths to match."""
        self.restore({"occupied": self.finest, "step": self.step})
        self.grid.copy_(self.occupied)

    def forget(self) -> None:
        self.stopped.zero_()
        self.rays.zero_()

    def finish(self, field: Field) -> None:
        """Drop cells that no ray has stopped in or beside since `forget`.

        Training never constrained the field there, and new views would see it as floaters.
        """
        size = len(self.grid)
        near = F.max_pool3d(distributed.maximum_(self.stopped)[None], 3, stride=1, padding=1)[0] > 0
        enough = self.rays * distributed.size() >= ENOUGH_RAYS * size**2 and near.any()
        if enough and self.recipe.culled:
            margin = round(size * max(1 - self.recipe.culled, 0) / 2)
            inner = (slice(margin, size - margin),) * 3
            self.occupied[inner] &= near[inner]
            # After training on a shorter step, parts may be thinner than the probes are apart.
            if self.recipe.tighten and self.step > self.width / 6:
                self.tighten(field)

    def tighten(self, field: Field) -> None:
        """Halve the cells and drop the empty halves. A coarse grid then renders 1.5 times as fast."""
        grid = F.interpolate(self.occupied[None, None].float(), scale_factor=2)[0, 0]
        cells, refresh_ = grid.flatten().nonzero()[:, 0].int(), self.backend.op(occupancy_torch.refresh_)
        grid.zero_()
        for probe in grid.new_tensor([[1, 1, 1], [3, 3, 1], [3, 1, 3], [1, 3, 3]]) / 4:
            refresh_(grid, cells, probe.expand(len(cells), 3), field, self.box, self.width, 1.0, self.options)
        if (grid > self.recipe.threshold).any():
            self.tight = grid > self.recipe.threshold
