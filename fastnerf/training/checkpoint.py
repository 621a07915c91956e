"""Saving a trainer into its run folder, and carrying on from there."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from torch import Tensor

from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.models.base import Model
from fastnerf.runs import format as runs
from fastnerf.runs.format import MODEL, PREVIEW, RESUME, Position
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene
from fastnerf.training.loop import Trainer


class Saver:
    def __init__(self, run: Run, trainer: Trainer) -> None:
        assert run.folder
        self.run, self.trainer, self.folder = run, trainer, run.folder
        self.replacing = trainer.step == 0 and any((self.folder / name).exists() for name in (MODEL, RESUME))

    def begin(self) -> None:
        """Describe the run, unless an earlier one still stands here: that goes only at the first save."""
        if not self.replacing:
            runs.write_manifest(self.folder, self.run)

    def save(self, finished: bool) -> None:
        trainer, model = self.trainer, self.trainer.model
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise UserError(
                f"Training diverged by step {trainer.step}. Earlier saves are kept. Try --precision fp32."
            )
        position = Position(trainer.step, trainer.seconds, finished)
        with atomic(self.folder / MODEL) as model_file, atomic(self.folder / RESUME) as resume_file:
            resume_file.write_bytes(runs.serialize(state(trainer), position))
            model_file.write_bytes(runs.serialize(model.export(), position))
            if self.replacing:
                for name in (MODEL, RESUME, PREVIEW):
                    (self.folder / name).unlink(missing_ok=True)
                self.replacing = False
                self.begin()


def state(trainer: Trainer) -> dict[str, Tensor]:
    """A copy of all that resuming needs. It holds the model too, so it is whole whenever the process dies."""
    model = {f"model.{name}": tensor for name, tensor in trainer.model.state_dict().items()}
    return {name: tensor.detach().clone() for name, tensor in (model | trainer.tensors()).items()}


def resumed(model: Model, scene: Scene, tensors: dict[str, Tensor], guard: Callable = nullcontext) -> Trainer:
    """A trainer in that `state`. The tensors are used within `guard()`."""
    with guard():
        model.restore(runs.section(tensors, "model"))
    trainer = Trainer(model.to(model.backend.device), scene)
    with guard():
        for name, tensor in trainer.tensors().items():
            tensor.copy_(tensors[name])
    trainer.optimizer.scale.clamp_(max=trainer.optimizer.max_scale)  # the precision may have changed
    return trainer


def restore(folder: Path, model: Model, scene: Scene) -> tuple[Trainer, bool]:
    """The trainer as it was saved, and whether it has nothing left to do."""
    tensors, position = runs.read_tensors(folder / RESUME)
    trainer = resumed(model, scene, tensors, lambda: runs.reading(folder / RESUME))
    trainer.step, trainer.seconds = position.step, position.seconds
    return trainer, position.finished and trainer.progress >= 1
