"""Saving a trainer into its run folder, and carrying on from there."""

from pathlib import Path

from fastnerf import runs
from fastnerf.errors import UserError
from fastnerf.model import Model
from fastnerf.runs import MODEL, RESUME, Position
from fastnerf.scenes import Scene
from fastnerf.train import Trainer


def save(folder: Path, trainer: Trainer, finished: bool) -> None:
    """The resume file holds the model too, so that it is whole whenever the process dies."""
    model, position = trainer.model, Position(trainer.step, trainer.seconds, finished)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError(
            f"Training diverged by step {trainer.step}. Earlier saves are kept. Try --precision fp32."
        )
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    runs.write_tensors(folder / RESUME, state | trainer.tensors(), position)
    runs.write_tensors(folder / MODEL, model.export(), position)


def restore(folder: Path, model: Model, scene: Scene) -> tuple[Trainer, bool]:
    """The trainer as it was saved, and whether it has nothing left to do."""
    tensors, position = runs.read_tensors(folder / RESUME)
    with runs.reading(folder / RESUME):
        model.restore(runs.section(tensors, "model"))
    trainer = Trainer(model.to(model.backend.device), scene)
    with runs.reading(folder / RESUME):
        for name, tensor in trainer.tensors().items():
            tensor.copy_(tensors[name])
    trainer.step, trainer.seconds = position.step, position.seconds
    trainer.optimizer.scale.clamp_(max=trainer.optimizer.max_scale)  # the precision may have changed
    return trainer, position.finished and trainer.progress >= 1
