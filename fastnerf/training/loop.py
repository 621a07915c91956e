"""The training step and the loop round it. Saving, logging and stopping belong to the caller."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from fastnerf.models.base import Group, Model, TrainingRays
from fastnerf.scenes import Scene
from fastnerf.training.batches import PERIOD, Batch, Batches
from fastnerf.training.clock import Clock
from fastnerf.training.cuda_graph import Graphed
from fastnerf.training.depth_prior import DepthPrior
from fastnerf.training.optim import Optimizer
from fastnerf_kernels.loss_torch import Record, pixel_loss


class Trainer:
    def __init__(self, model: Model, scene: Scene) -> None:
        assert model.config.batch_rays, "call Model.complete first"
        self.model, self.config, device = model, model.config, model.backend.device
        prior = DepthPrior.of(scene, model.config, device) if model.recipe.depth else None
        self.batches = Batches(scene, model.config.batch_rays, model.recipe, device, prior)
        self.rays = TrainingRays(
            len(self.batches.pixels), partial(self.batches.all_rays, chunk=model.chunk_rays)
        )
        views = len(scene.splits["train"]) if model.recipe.exposure_rate else 0
        self.exposure = nn.Parameter(torch.zeros(views, 3, device=device))  # log gains
        self.error = torch.zeros((), device=device)  # running mean squared error
        self.step, self.seconds, self.clock = 0, 0.0, Clock(model.backend)
        self.optimizer = self._optimizer()
        self.graph: Graphed | None = None

    @property
    def progress(self) -> float:
        return self.config.progress(self.step, self.seconds)

    def loss(self, batch: Batch) -> Tensor:
        passes, penalty = self.model.predict(batch.rays, batch.jitter)
        add_error = self.model.backend.op(pixel_loss)
        exposure = self.exposure if len(self.exposure) else None
        loss = penalty if isinstance(penalty, Tensor) else None
        for pixels in passes:
            record = Record(self.batches.recent, self.error) if pixels is passes[-1] else None
            loss = add_error(*pixels, exposure, loss, batch.targets, record)
        assert loss is not None
        return loss

    def train(self, lock: "threading.RLock | None" = None) -> Iterator[None]:
        """Take steps until the budget is spent, each under `lock`, yielding after each."""
        self.clock.start(self.seconds)
        while self.progress < 1:
            with self.clock.holding(lock) if lock else nullcontext():
                self._advance()
            self.step += 1
            self.seconds = self.clock.read()
            yield

    def finish(self) -> None:
        self._maintain(1.0)

    def tensors(self) -> dict[str, Tensor]:
        """The live state beside the model's, by name."""
        named = {"exposure": self.exposure.data, "error": self.error}
        named |= {f"optimizer.{name}": tensor for name, tensor in self.optimizer.tensors().items()}
        return named | {f"batches.{name}": tensor for name, tensor in self.batches.tensors().items()}

    def _advance(self) -> None:
        if self.step % PERIOD == 0:
            self.batches.reweigh(early=self.step < 500)
        batch = self.batches.of_step(self.step, lambda first: self._reseed(2 * first))
        self._reseed(2 * self.step + 1)
        self._maintain(self.progress)
        self.optimizer.prepare(share := self.model.rate(self.step, self.progress))
        if self.step % PERIOD == 0:
            self.exposure.data.mul_(1 - share * self.model.recipe.exposure_decay)

        def step() -> None:
            self.optimizer.step(self.loss(batch))

        if self.model.backend.gpu and self.model.backend.fused:
            self.graph = self.graph or Graphed(step)
        (self.graph or step)()

    def _reseed(self, turn: int) -> None:
        """The random state follows from the seed and step alone, so resuming restores it exactly."""
        self.model.backend.generator.manual_seed(self.config.seed * 2654435761 + turn)

    def _maintain(self, progress: float) -> None:
        if self.model.maintain(self.step, progress, self.rays):
            self.graph = None
            skipped, self.optimizer = self.optimizer.skipped, self._optimizer()
            self.optimizer.skipped += skipped

    def _optimizer(self) -> Optimizer:
        exposure = [Group([self.exposure], self.model.recipe.exposure_rate)] if len(self.exposure) else []
        scale = self.model.scale_per_ray * self.batches.size
        return Optimizer(self.model.tuned_groups() + exposure, self.model.backend, scale)
