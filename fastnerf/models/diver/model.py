"""The DIVeR model, and its passage through the stages of training."""

import logging
import math
from dataclasses import replace
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastnerf.config import Config
from fastnerf.core import distributed
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.base import Group, Model, Pixels, Prediction, TrainingRays
from fastnerf.models.diver import recipes
from fastnerf.models.diver.grid import Grid
from fastnerf.models.diver.networks import Decoder, Generator
from fastnerf.models.diver.part import Part, compact, unpack
from fastnerf.models.diver.priors import Priors, least_peak
from fastnerf.models.diver.stored import StoredDiver, chunk_rays
from fastnerf.models.diver.warp import Warp, from_near, warped
from fastnerf.models.recipe import Recipe
from fastnerf_kernels.diver import pack_torch, voxels_torch
from fastnerf_kernels.diver.contraction_torch import traverse
from fastnerf_kernels.diver.decoder_torch import FEATURES

log = logging.getLogger(__name__)
FOG, SMOOTH_FOG = 0.01, 0.2  # raw densities that give each hit in a new field an optical depth of about 0.01
SETTLING = 100  # steps before a stage's weights count toward a cull; after 32, a glass pane lost its top
# Per square of a grid's side: the rays that a cull must have seen, and the most voxels that it may leave.
ENOUGH_RAYS, MOST_VOXELS = 24, 64
SMOOTHING_STEPS = 8
GROWTH = 1.25  # the least by which a longer budget refines the grid; then half of that budget remains


class Diver(Model):
    """Trains one grid."""

    scale_per_ray = 512.0  # at NeRF's scale, the sparsity term's gradient would round to zero in fp16
    recipe: recipes.DiverRecipe
    features: nn.Parameter | None  # [P, FEATURES] before any tanh; None while the generator makes them
    generator: Generator | None
    voxels: Tensor  # the grid's positions, as a buffer
    peaks: Tensor  # [V] each voxel's largest weight since the step `watched`

    def __init__(self, config: Config, space: Space, backend: Backend, recipe: Recipe | None = None) -> None:
        super().__init__(config, space, backend, recipe)
        self.range = self.recipe.tanh_range if config.quantize else 1.0
        self.chunk_rays, self.warp = chunk_rays(backend), Warp.of(space)
        self.priors = Priors(self.recipe)
        assert config.grid, "call Diver.complete first"
        # The final grid's side that the present voxels are cut for, and the most that a longer budget gives.
        self.side = self.finest = config.grid
        self.stages = recipes.stages(config, self.recipe.eighth)
        self.stage, self.began, self.watched = 0, 0, -1  # the stage's index and first step; -1 is not yet
        if space.kind != "bounded":
            self.stages = recipes.stages_of_photographs(config, self.recipe.eighth)
        self._parts: list[Part] | None = None
        self._start(self._grid(torch.ones(self._shape()).nonzero()))

    @classmethod
    def resolve(cls, config: Config, space: Space) -> recipes.DiverRecipe:
        return recipes.recipe(config, space)

    @classmethod
    def complete(cls, config: Config, space: Space, backend: Backend, image_size: int) -> Config:
        paper = config.recipe == "paper"
        if config.steps is None and config.seconds is None:
            budget = 170 if backend.gpu else 300
            config = (
                replace(config, steps=200_000) if paper and backend.gpu else replace(config, seconds=budget)
            )
        config = replace(config, batch_rays=config.batch_rays or recipes.default_batch(config, backend.gpu))
        finest = recipes.finest_grid(config, image_size, space)
        default = finest if backend.gpu else min(finest, recipes.affordable_grid(config, space))
        return replace(config, grid=config.grid or default)

    @classmethod
    def memory(cls, config: Config, space: Space, backend: Backend) -> int:
        assert config.grid and config.batch_rays
        shape = recipes.grid_shape(config.grid, space, 1)
        voxels = min(math.prod(shape), _most_voxels(config.grid, space))
        # Features, their gradient and any Adam moments, half as much again in passing, and look-up tables.
        copies = 3 if cls.resolve(config, space).by_rows else 6
        field = voxels * (copies * 4 * FEATURES + 64) + 12 * math.prod(shape)
        # The kernels reserve a record for every possible hit; PyTorch holds activations for the real ones.
        hits = config.batch_rays * (148 * sum(shape) if backend.fused else 300 * config.grid)
        implicit = recipes.has_implicit(config)
        return field + hits + implicit * min(voxels, Generator.CHUNK) * Generator.WIDTH * Generator.DEPTH * 6

    @classmethod
    def stored(
        cls,
        config: Config,
        space: Space,
        backend: Backend,
        tensors: dict[str, Tensor],
        recipe: Recipe | None = None,
    ) -> StoredDiver:
        return StoredDiver(config, space, backend, unpack(tensors, backend))

    def begin(self, asked: Config, image_size: int) -> None:
        self.finest = asked.grid or recipes.finest_grid(self.config, image_size, self.space)

    @property
    def parts(self) -> list[Part]:
        """The model as its file holds it, so that it draws the same before and after saving."""
        if self._parts is None:
            with torch.no_grad():
                features, unit = self._features(), 1.0
                if self.recipe.as_bytes and not self.config.quantize:
                    unit = float(features.norm(math.inf).clamp(min=1e-6))
                features = compact(features / unit, self.recipe.as_bytes or self.config.quantize)
                decoder = self.decoder.packed(self.range * unit)
            random = self.config.integrator == "random"
            self._parts = [
                Part(self.grid, features, decoder, None, random, self.backend, self.warp, self.recipe.smooth)
            ]
        return self._parts

    def render(self, rays: Rays) -> Pixels:
        return self._snapshot().render(rays)

    def render_between(self, rays: Rays, first: Tensor, last: Tensor) -> Pixels:
        return self._snapshot().render_between(rays, first, last)

    def density(self, points: Tensor) -> Tensor:
        return self._snapshot().density(points)

    def predict(self, rays: Rays, jitter: Tensor) -> Prediction:
        rays, restore = from_near(self.space, self.priors.blurred(rays))
        sums = self._march(self._features(rays), rays, jitter)
        distributed.maximum_(self.peaks)
        return Prediction([restore(Pixels(*sums[:3]))], self.priors.penalty(sums))

    def groups(self) -> list[Group]:
        recipe = self.recipe
        if not recipe.shampoo:
            return [Group(list(self.parameters()), recipe.rate * (1 if self.stage else 2))]
        matrices = [x for x in self.decoder.parameters() if x.dim() == 2 and len(x) > 3]  # not the heads
        others = [x for x in self.decoder.parameters() if not any(x is matrix for matrix in matrices)]
        source = self.generator.parameters() if self.generator else self.parameters(recurse=False)
        rate = recipe.generator_rate if self.generator else recipe.feature_rate
        return [
            # A vertex's gradient is a mean over rays that nearly all miss it, and would drown in 1e-8.
            Group(list(source), rate, "rows" if self._by_rows else "adam", betas=(0.9, 0.99), eps=1e-15),
            Group(matrices, recipe.rate, "shampoo", betas=(0.9, 0.97)),
            Group(others, recipe.rate, betas=(0.9, 0.99), eps=1e-15),
        ]

    def rate(self, step: int, progress: float) -> float:
        warm_up, hold, floor = self.recipe.warm_up, self.recipe.hold, self.recipe.floor
        rising, falling = (step - self.began + 1) / max(warm_up, 1), (1 - progress) / max(1 - hold, 1e-9)
        ageing = math.sqrt(self.recipe.steady / max(step, self.recipe.steady)) if self.recipe.steady else 1
        return min(1, rising) * min(1, max(floor, falling)) * ageing

    @torch.no_grad()
    def maintain(self, step: int, progress: float, training: TrainingRays) -> bool:
        """Stages end on schedule, but never before their cull has its evidence."""
        assert self.config.batch_rays
        self._parts = None
        self.priors.maintain(progress)
        if self.side != self.config.grid:
            self._refine(step)
            return True
        start, end = self.stages[self.stage - 1].end if self.stage else 0, self.stages[self.stage].end
        if self.watched < 0 and step >= self.began + SETTLING and progress >= (start + end) / 2:
            self.watched = step
            self.peaks.zero_()
        seen = (step - self.watched) * self.config.batch_rays
        if progress >= 1 and self.stages[self.stage].coarseness > 1:
            log.warning(
                "The budget ran out on a grid of %d, short of %d.", max(self._shape()), self.config.grid
            )
        if self.watched >= 0 and progress >= end and (self.recipe.survey or seen >= self._enough_rays()):
            if self.recipe.survey:
                self._survey(step, training)
            self._cull(step, advance=progress < 1)
            return True
        if self.features is not None and self.recipe.smoothing:
            plenty = training.pixels / max(self.recipe.few_pixels * len(self.features), 1)
            if step % round(SMOOTHING_STEPS * max(plenty, 1)) == 1:
                around = F.embedding_bag(self.grid.neighbours, self.features.detach(), mode="mean")
                self.features.lerp_(around, self.recipe.smoothing * self.rate(step, progress))
        return False

    def export(self) -> dict[str, Tensor]:
        return self._snapshot().export()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """A grid that a shorter budget held back is refined at the next step."""
        self.set_extra_state(tensors["_extra_state"])
        self._start(self._grid(tensors["voxels"]))
        self.load_state_dict(tensors)
        side = (
            min(self.finest, recipes.affordable_grid(self.config, self.space))
            if self.finest > self.side
            else self.side
        )
        self.config = replace(self.config, grid=side if side >= GROWTH * self.side else self.side)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.stage, self.began, self.watched, self.side, self.finest])

    def set_extra_state(self, state: Tensor) -> None:
        self.stage, self.began, self.watched, *sides = state.tolist()
        self.side, finest = sides or (self.side, self.side)  # format 1 has neither
        self.finest = min(self.finest, finest)

    @property
    def implicit(self) -> bool:
        return self.stages[self.stage].features == "implicit"

    @property
    def _by_rows(self) -> bool:
        return self.recipe.by_rows and not self.implicit

    def _snapshot(self) -> StoredDiver:
        return StoredDiver(self.config, self.space, self.backend, self.parts)

    def _shape(self) -> list[int]:
        return recipes.grid_shape(self.side, self.space, self.stages[self.stage].coarseness)

    def _enough_rays(self) -> int:
        return ENOUGH_RAYS * max(self._shape()) ** 2

    def _grid(self, positions: Tensor) -> Grid:
        scale = recipes.voxels_per_length(self.side, self.space) / self.stages[self.stage].coarseness
        device = self.backend.device
        return Grid(positions.to(device), torch.tensor([*warped(self.space).lower, scale], device=device))

    def _adopt(self, grid: Grid, features: Tensor | None) -> None:
        self.grid, self._parts = grid, None
        self.register_buffer("voxels", grid.positions)
        self.register_buffer("peaks", torch.zeros(len(grid), device=self.backend.device))
        self.features = None if features is None else nn.Parameter(features)

    def _start(self, grid: Grid) -> None:
        """Begin the present stage from nothing. The CPU's generator makes it alike on every device."""
        device, vertices = self.backend.device, len(grid.vertices)
        self._adopt(grid, None if self.implicit else 0.01 * torch.randn(vertices, FEATURES).to(device))
        # A coarse stage that only finds the voxels has the wide decoder, as in the paper.
        scout = self.stage == 0 and self.stages[1].features != "inherited"
        self.decoder = Decoder(64 if scout or self.config.method == "diver64" else 32).to(device)
        self.generator = Generator().to(device) if self.implicit else None
        with torch.no_grad():
            fog = SMOOTH_FOG if self.recipe.smooth else FOG
            self.decoder.start_at(fog, self._raw_features(slice(None, None, 1 + vertices // 1024)))

    def _raw_features(self, rows: Tensor | slice = slice(None)) -> Tensor:
        if self.features is not None:
            return self.features[rows]
        assert self.generator
        return self.generator(2 * self.grid.vertices[rows] / (max(self._shape()) + 1) - 1, self.backend.dtype)

    def _features(self, rays: Rays | None = None) -> Tensor:  # [P, FEATURES]
        """In units of `range`. Where shapes are free to change, those that no ray touches may be zero."""
        if self.features is not None:
            features: Tensor = self.features
        elif rays is None or self.backend.fused:
            features = self._raw_features()
        else:
            voxel = traverse(self.grid.voxels, *self.warp.rays(rays)[:2], self.warp.contracted).voxel
            rows = self.grid.voxels.corners[voxel].unique().long()
            features = self.peaks.new_zeros(len(self.grid.vertices), FEATURES)
            features = features.index_copy(0, rows, self._raw_features(rows))
        return (features / self.range).tanh_() if self.config.quantize else features

    def _march(self, features: Tensor, rays: Rays, jitter: Tensor) -> voxels_torch.Sums:
        query = voxels_torch.Query(
            self.grid.voxels,
            features,
            self.backend.op(pack_torch.pack)(*self.decoder.layers(), self.range),
            *self.warp.rays(rays),
            dtype=self.backend.dtype,
            stop=self.recipe.stop or -1,
            jitter=jitter if self.config.integrator == "random" else None,
            rectified=self.recipe.rectified,
            contracted=self.warp.contracted,
            smooth=self.recipe.smooth,
            sparse=self._by_rows and not (self.config.quantize or self.backend.gpu),
        )
        return self.backend.op(voxels_torch.march)(query, self.peaks)

    def _survey(self, step: int, training: TrainingRays) -> None:
        """The paper's evidence for a cull: the training rays anew, though no more than the stage has used."""
        assert self.config.batch_rays
        wanted = max((step - self.began) * self.config.batch_rays, self._enough_rays())
        features = self._features()
        self.peaks.zero_()
        for index, rays in enumerate(training.every(max(math.isqrt(training.pixels // wanted), 1))):
            if index % distributed.size() == distributed.rank():
                self._march(
                    features, from_near(self.space, rays)[0], torch.full_like(rays.origins[:, 0], 0.5)
                )
        distributed.maximum_(self.peaks)

    def _refine(self, step: int) -> None:
        """Carry the field over to the grid that the settings now name, and begin the stage again."""
        assert self.config.grid
        log.info("The longer budget refines the grid from %d to %d.", self.side, self.config.grid)
        old, factor = self.grid, Fraction(self.config.grid, self.side)
        self.side, self.began, self.watched = self.config.grid, step, -1
        # No voxel is dropped for being faint: the peaks are not complete.
        grid = old.split(
            _visible(1 + self.peaks, 0, _most_voxels(self.side, self.space) // factor**3),
            factor,
            self._shape(),
        )
        self._adopt(grid, None if self.features is None else grid.inherit(old, self.features, factor))
        self.decoder.thin(float(factor), self.recipe.smooth)

    def _cull(self, step: int, advance: bool) -> None:
        """Drop the voxels that nothing saw, and perhaps go on to the next stage."""
        ended, following = self.stages[self.stage], self.stages[self.stage + advance]
        old, factor = self.grid, ended.coarseness // following.coarseness
        afresh = advance and following.features != "inherited"
        features = None if afresh or following.features == "implicit" else self._raw_features()
        # The coarsest grid misses thin parts, so the next keeps a margin.
        peaks = old.around(self.peaks, "amax") if factor > 1 and following.coarseness > 1 else self.peaks
        least = self.recipe.visible
        if self.recipe.most_vertices and ended.coarseness == 1:
            least = max(least, least_peak(old, peaks, self.recipe.most_vertices))
        self.stage, self.began, self.watched = self.stage + advance, step, -1
        grid = old.split(
            _visible(peaks, least, _most_voxels(max(self._shape()), self.space) // factor**3),
            factor,
            self._shape(),
        )
        if afresh:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.config.seed + self.stage)
                self._start(grid)
        elif features is None:
            self._adopt(grid, None)
        else:
            self._adopt(grid, grid.inherit(old, features, factor))
            self.generator = None
            self.decoder.thin(factor, self.recipe.smooth)


def _most_voxels(side: int, space: Space) -> int:
    return MOST_VOXELS * side**2 // (2 if space.kind == "forward" else 1)


def _visible(peaks: Tensor, least: float, most: int) -> Tensor:  # [V] -> [V] bool
    """The voxels to keep: never none, and never more than `most`."""
    kept = peaks > least
    if not kept.any():
        kept = ~kept
    if kept.sum() > most:
        log.warning(
            "The scene fills much of its box: keeping the %d most visible of %d voxels.", most, kept.sum()
        )
        kept[peaks.argsort(descending=True, stable=True)[most:]] = False
    return kept
