"""Saving a trainer into its run folder, and carrying on from there."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from fastnerf.core.backend import Backend
from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.models.base import Model
from fastnerf.models.select import model_class
from fastnerf.runs import format as runs
from fastnerf.runs import successor, tensors
from fastnerf.runs.format import MODEL, NEXT, RESUME
from fastnerf.runs.run import Run
from fastnerf.runs.tensors import Position, read_position, read_tensors, section
from fastnerf.scenes import Scene
from fastnerf.training.loop import Trainer


class Saver(ExitStack):
    """Training waits only for a copy in the host's memory. Closing waits for the disk.

    A finished run, or one that is being overwritten, stays as it is: `folder` is then its successor's.
    """

    def __init__(self, run: Run, trainer: Trainer, resumed: Path | None) -> None:
        super().__init__()
        assert run.folder
        self.trainer, self.folder = trainer, resumed or run.folder
        self.writer, self.writing = self.enter_context(ThreadPoolExecutor(1)), list[Future]()
        self.callback(self.wait)
        extending = resumed == run.folder and read_position(run.folder / RESUME).finished
        replacing = not resumed and bool(successor.latest_save(run.folder) or (run.folder / MODEL).exists())
        if extending or replacing:
            successor.begin(run.folder, extending)
            self.folder = run.folder / NEXT
        runs.write_manifest(self.folder, run)
        if extending or replacing:  # from now on, --resume means this run
            self.save(finished=False)
            self.wait()

    def save(self, finished: bool) -> None:
        trainer, model = self.trainer, self.trainer.model
        self.wait()
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise UserError(
                f"Training diverged by step {trainer.step}. Earlier saves are kept. Try --precision fp32."
            )
        copies = tensors.on_host(_live(trainer)), tensors.on_host(model.export())
        position = Position(trainer.step, trainer.seconds, finished)
        self.writing.append(self.writer.submit(self._write, *copies, position))

    def wait(self) -> None:
        """Raises what the last write raised."""
        if self.writing:
            self.writing.pop().result()

    def _write(self, resume: dict[str, Tensor], model: dict[str, Tensor], position: Position) -> None:
        with atomic(self.folder / MODEL) as model_file, atomic(self.folder / RESUME) as resume_file:
            tensors.save(resume_file, resume, position)
            tensors.save(model_file, model, position)


def state(trainer: Trainer) -> dict[str, Tensor]:
    """A copy of all that resuming needs."""
    return {name: tensor.detach().clone() for name, tensor in _live(trainer).items()}


def _live(trainer: Trainer) -> dict[str, Tensor]:
    """It holds the model too, so the resume file is whole whenever the process dies."""
    return {f"model.{name}": x for name, x in trainer.model.state_dict().items()} | trainer.tensors()


def resumed(model: Model, scene: Scene, saved: dict[str, Tensor], guard: Callable = nullcontext) -> Trainer:
    """A trainer in that `state`. The tensors are used within `guard()`."""
    with guard():
        model.restore(section(saved, "model"))
    trainer = Trainer(model.to(model.backend.device), scene)
    saved = {f"optimizer.{name}": x for name, x in trainer.optimizer.roots().items()} | saved  # from format 3
    with guard():
        for name, tensor in trainer.tensors().items():
            tensor.copy_(saved[name])
    trainer.optimizer.scale.clamp_(max=trainer.optimizer.max_scale)  # the precision may have changed
    return trainer


def restore(folder: Path, model: Model, scene: Scene) -> Trainer:
    saved, position = read_tensors(folder / RESUME)
    trainer = resumed(model, scene, saved, lambda: runs.fitting(folder / RESUME))
    trainer.step, trainer.seconds = position.step, position.seconds
    return trainer


def repair(folder: Path, place: Path) -> None:
    """Write the model file in `place` from its resume file, if it is damaged, missing or a save behind."""
    with suppress(UserError):
        if read_tensors(place / MODEL)[1] == read_position(place / RESUME):
            return
    manifest, (saved, position) = runs.read_manifest(place), read_tensors(place / RESUME)
    model = model_class(manifest.config)(
        manifest.config, manifest.space, Backend(torch.device("cpu")), manifest.recipe
    )
    with runs.fitting(place / RESUME):
        model.restore(section(saved, "model"))
    tensors.write_tensors(place / MODEL, model.export(), position)
    successor.promote(folder)
