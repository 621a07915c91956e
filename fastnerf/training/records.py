"""What `fit` does between steps: reports, validation, saves and the user's callback, each when it is due."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from fastnerf.core import distributed
from fastnerf.core.errors import UserError
from fastnerf.runs import successor
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene
from fastnerf.training.checkpoint import Saver
from fastnerf.training.loop import Trainer
from fastnerf.training.monitor import Reporter
from fastnerf.training.preparation import Save

log = logging.getLogger(__name__)
SAVE_SECONDS = 20  # leaves room for a slow step and the save itself, so that saves are under 30 s apart
REPORT_SECONDS = 0.5
VALIDATION_SHARE, VALIDATION_STEPS = 0.05, 50  # of the budget between validations, and the fewest steps


class Records:
    """Every process makes the same calls, and the first does the work."""

    def __init__(
        self, run: Run, trainer: Trainer, scene: Scene, save: Save | None, tensorboard: bool
    ) -> None:
        if tensorboard and str(run.folder).encode(errors="ignore").decode() != str(run.folder):
            raise UserError("TensorBoard cannot write under a name that is not UTF-8. Choose another --out.")
        self.run, self.trainer, self.scene, self.tensorboard = run, trainer, scene, tensorboard
        self.resumed, self.open = save.folder if save else None, ExitStack()
        self.reported = self.saved = trainer.seconds
        self.validated = trainer.step, trainer.progress

    def __enter__(self) -> Self:
        def begin() -> None:
            with ExitStack() as stack, self.run.lock:
                self.saver = stack.enter_context(Saver(self.run, self.trainer, self.resumed))
                reporter = Reporter(self.run, self.trainer, self.scene, self.saver.folder, self.tensorboard)
                self.reporter = stack.enter_context(reporter)
                self.open = stack.pop_all()

        distributed.on_first(begin)
        return self

    def __exit__(self, *_: object) -> None:
        self.trainer.graph = None  # it refers back to the trainer, and holds GPU memory
        self.open.close()

    def after_step(self) -> None:
        trainer, (step, progress) = self.trainer, self.validated
        self.run.step, self.run.seconds = trainer.step, trainer.seconds
        if trainer.progress >= 1:
            return  # `conclude` follows
        if trainer.progress >= progress + VALIDATION_SHARE and trainer.step >= step + VALIDATION_STEPS:
            self.validated, self.reported = (trainer.step, trainer.progress), trainer.seconds
            self._off_the_clock(lambda: self.reporter.update(validate=True))
        if trainer.seconds >= self.saved + SAVE_SECONDS:
            self.saved = self.reported = trainer.seconds
            self._off_the_clock(lambda: self._save(finished=False))
        if trainer.seconds >= self.reported + REPORT_SECONDS and distributed.rank() == 0:
            self.reported = trainer.seconds
            self.reporter.update()

    def ask(self, callback: Callable[[Run], object] | None) -> bool:
        """Whether the callback wants to stop."""
        return callback is not None and self._off_the_clock(lambda: bool(callback(self.run)))

    def conclude(self, finished: bool) -> None:
        def write() -> None:
            assert self.run.folder
            self.reporter.update(validate=finished)
            self._save(finished)
            self.open.close()
            successor.promote(self.run.folder)
            if not finished:
                advice = "Repeat the command with --resume."
                if self.saver.folder != self.run.folder:
                    advice += f" The earlier run stays in {self.run.folder} until this one finishes."
                log.info("Stopped at step %d and saved %s. %s", self.run.step, self.saver.folder, advice)

        if finished:
            with self.run.lock:
                self.trainer.finish()
        distributed.on_first(write)

    def _save(self, finished: bool) -> None:
        with self.run.lock:
            self.reporter.update()
            self.saver.save(finished)
        self.reporter.thumbnail()

    def _off_the_clock[T](self, work: Callable[[], T]) -> T:
        with self.trainer.clock.stopped():
            return distributed.on_first(work)
