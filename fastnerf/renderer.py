"""NeRF as a `torch.nn.Module`, for training loops of your own. docs/renderer.md is its manual."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastnerf.config import Box, Config, Precision, checked_box
from fastnerf.core import backend
from fastnerf.core.errors import UserError
from fastnerf.core.space import Rays, Space
from fastnerf.models.nerf import FastNerf, PaperNerf
from fastnerf.models.nerf.network import Network
from fastnerf.models.nerf.occupancy import Occupancy
from fastnerf.runs.check import checked
from fastnerf.runs.run import Run
from fastnerf_kernels.nerf import field_torch, render_torch
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.render_torch import Options, Samples

STOP = 1e-4  # transmittance at which a ray ends
CUTOFF = 1e-6  # of the mean sample's gradient, below which one is lost in fp32's rounding


class Rendering(NamedTuple):
    rgb: Tensor  # [R, 3] with no background: add `(1 - opacity) * yours`
    depth: Tensor  # [R] sum of weight * t
    opacity: Tensor  # [R] sum of the weights
    weights: Tensor  # [R, S]
    t: Tensor  # [R, S] the samples' depths; 0 where the grid placed none


class Renderer(nn.Module):
    """The 8×256 network, an occupancy grid over `box`, and compositing. Gradients are right or raise."""

    def __init__(
        self,
        box: Box = (-1.5, -1.5, -1.5, 1.5, 1.5, 1.5),
        *,
        pos_freqs: int = 10,
        dir_freqs: int = 4,
        view_dirs: bool = True,
        precision: Precision = "auto",
    ) -> None:
        super().__init__()
        corners = checked_box("box", box)
        self.config = Config(
            pos_freqs=pos_freqs, dir_freqs=dir_freqs, view_dirs=view_dirs, precision=precision
        )
        self.space, self.backend = (
            Space(lower=corners[:3], upper=corners[3:]),
            backend.Backend(torch.device("cpu")),
        )
        # The paper's encoding and initial weights suit any optimiser. The fast recipe's need its own.
        recipe = FastNerf.resolve(self.config, self.space)
        self.network = Network(self.config, self.space, True, math.log(recipe.first_density))
        self.occupancy: Occupancy | None = Occupancy(self.space, recipe, self.backend)
        self.bands: Tensor | None = None  # [pos_freqs] scales each frequency of the positions' encoding
        self._chosen: dict[torch.device, backend.Backend] = {}

    @classmethod
    def from_run(cls, run: Run, precision: Precision = "auto") -> "Renderer":
        """A copy of a trained NeRF, on the run's device. It takes rays in the scene's own coordinates."""
        if not isinstance(model := run.model, FastNerf | PaperNerf):
            raise UserError(f"A Renderer takes a NeRF run, not one of --method {run.config.method}.")
        with torch.random.fork_rng(devices=[]):
            made = cls()
        made.config = replace(run.config, precision=precision)
        made.space, made.network = run.space, copy.deepcopy(model.network)
        made.occupancy = copy.deepcopy(model.occupancy) if isinstance(model, FastNerf) else None
        if made.occupancy:
            made.occupancy.restore(made.occupancy.export())
        return made

    def forward(
        self,
        origins: Tensor,  # [R, 3]
        directions: Tensor,  # [R, 3] used as given, so `t` is in units of their length
        t: Tensor | None = None,  # [R, S] ascending; by default the grid places the samples
        intervals: Tensor | None = None,  # [R, S] in units of `t`; by default up to the next sample
    ) -> Rendering:
        self._check(origins=origins, directions=directions)
        with self._running() as chosen:
            rays, jitter = self.space.rays(origins, directions), None
            if t is None:
                if intervals is not None:
                    raise UserError("intervals need t")
                jitter = torch.rand_like(rays.origins[:, 0]) if self.training else None
                samples = self._marched(rays, jitter)
            else:
                samples = self._given(rays, t, intervals)
            options = Options(chosen.dtype, STOP, CUTOFF, tiling=chosen.tiling)
            rgb, depth, opacity, weights = chosen.op(render_torch.render)(self._field(), samples, options)
            if jitter is not None:
                self._grid().observe(rays, samples.t, weights, jitter)
            depth = self.space.depth(origins, directions, depth, opacity)
            return Rendering(rgb, depth, opacity, weights, samples.t)

    def update_grid(self, step: int, samples: float = 16) -> None:
        """Call before each training step. Empties cells, and spaces samples to spend this many a ray."""
        with self._running():
            self._grid().maintain(step, self._field, samples)

    def density(self, points: Tensor) -> Tensor:  # [N, 3] -> [N]
        """Per unit of length, and whatever the grid says."""
        with self._running():
            return self.space.scale * field_torch.activate(
                self.network.field(), self._raw(points, points)[:, 3]
            )

    def colour(self, points: Tensor, directions: Tensor) -> Tensor:  # [N, 3] each -> [N, 3]
        """As seen along `directions`."""
        with self._running():
            return self._raw(points, directions)[:, :3].sigmoid()

    def normals(self, points: Tensor) -> Tensor:  # [N, 3] -> [N, 3]
        """Unit vectors along which density falls fastest."""
        differentiable, slopes = torch.is_grad_enabled(), []
        with self._running(), torch.inference_mode(False), torch.enable_grad():
            for chunk in points.split(field_torch.chunk_samples(points.device)):
                if not (differentiable and chunk.requires_grad):
                    chunk = chunk.detach().clone().requires_grad_()
                total = self._raw(chunk, chunk.detach())[:, 3].sum()
                slopes += torch.autograd.grad(total, chunk, create_graph=differentiable)
        return -F.normalize(torch.cat(slopes), dim=1)

    def get_extra_state(self) -> dict[str, Any]:
        meaning = asdict(self.space), self.config.recipe, tuple(self.network.octaves)
        return {"meaning": meaning, "bands": self.bands}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Called before the network and the grid are loaded."""
        if state["meaning"] != self.get_extra_state()["meaning"]:
            raise UserError(
                "That state is of a Renderer with another box or run. Make this one in the same way."
            )
        self.bands = state["bands"]

    @contextmanager
    def _running(self) -> Iterator[backend.Backend]:
        """On the parameters' device, in the renderer's own precision."""
        weight = self.network.weights["0"]
        if weight.dtype != torch.float32:
            raise UserError(
                f"A Renderer's parameters must stay float32, not {weight.dtype}. See `precision`."
            )
        if weight.device not in self._chosen:
            with torch.cuda.device(weight.device if weight.is_cuda else -1):  # choosing makes it current
                best = backend.choose(str(weight.device), self.config.precision)
                self._chosen[weight.device] = checked(best, self.config, self.space, None)
        self.backend = self._chosen[weight.device]
        with self.backend.current(), torch.autocast(weight.device.type, enabled=False):
            yield self.backend

    def _check(self, **vectors: Tensor) -> None:
        device, count = self.network.weights["0"].device, len(next(iter(vectors.values())))
        for name, x in vectors.items():
            if x.shape != (count, 3) or x.device != device:
                raise UserError(
                    f"{name} must be {(count, 3)} on {device}, not {tuple(x.shape)} on {x.device}"
                )

    def _grid(self) -> Occupancy:
        if self.occupancy is None:
            raise UserError("A run of the paper's recipe has no occupancy grid, so give the depths `t`.")
        self.occupancy.backend = self.backend
        return self.occupancy

    def _field(self) -> Field:
        field = self.network.field()
        if self.bands is None:
            return field
        if self.bands.shape != (self.config.pos_freqs,):
            raise UserError(f"bands must be {(self.config.pos_freqs,)}, not {tuple(self.bands.shape)}")
        return field.with_bands(self.bands.to(field.weights[0]))

    def _marched(self, rays: Rays, jitter: Tensor | None) -> Samples:
        """The depths are constants. At fixed depths, intervals grow with the directions."""
        samples = self._grid().march(rays, jitter)
        used = torch.arange(samples.t.shape[1], device=samples.t.device) < samples.counts[:, None]
        samples = samples._replace(t=torch.where(used, samples.t, 0))
        if not rays.directions.requires_grad:
            return samples
        length = rays.directions.norm(dim=1, keepdim=True).clamp(min=1e-20)
        return samples._replace(delta=samples.delta * (length / length.detach()))

    def _given(self, rays: Rays, t: Tensor, intervals: Tensor | None) -> Samples:
        if self.space.kind != "bounded":
            raise UserError(
                f"A run in {self.space.kind} space bends depths, so only its grid can place them."
            )
        if t.dim() != 2 or len(t) != len(rays.origins) or t.shape[1] < 1 + (intervals is None):
            raise UserError(f"t must be ({len(rays.origins)}, 2 or more), not {tuple(t.shape)}")
        t = t.float()
        if intervals is None:
            intervals = torch.cat([t.diff(dim=1), t[:, -2:].diff(dim=1)], dim=1)
        if not (t.is_cuda and torch.cuda.is_current_stream_capturing()) and (intervals < 0).any():
            raise UserError("t must ascend along each ray, and no interval may be negative")
        delta = intervals.float().expand_as(t) * rays.directions.norm(dim=1, keepdim=True)
        return Samples(*rays, t, delta, torch.full_like(t[:, 0], t.shape[1], dtype=torch.int32))

    def _raw(self, points: Tensor, directions: Tensor) -> Tensor:
        self._check(points=points, directions=directions)
        field, size = self._field().folded(), field_torch.chunk_samples(points.device)
        inside, views = self.space.points(points), self.space.rays(points, directions).views
        chunks = zip(inside.split(size), views.split(size))
        return torch.cat([field_torch.raw_outputs(field, *chunk) for chunk in chunks])
