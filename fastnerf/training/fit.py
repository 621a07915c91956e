"""`fit`: from a scene to a saved run."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from fastnerf.config import Config
from fastnerf.core import backend, distributed, peers, signals
from fastnerf.core.errors import require
from fastnerf.runs import format as runs
from fastnerf.runs.claim import claim
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene
from fastnerf.training import checkpoint, preparation
from fastnerf.training.loop import Trainer
from fastnerf.training.monitor import write_preview
from fastnerf.training.records import Records

log = logging.getLogger(__name__)


def fit(
    scene: str | os.PathLike | Scene | None = None,
    out: str | os.PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    callback: Callable[[Run], object] | None = None,
    watch: Callable[[Run], AbstractContextManager] | None = None,
    **settings: Any,
) -> Run:
    """Train on a `Scene`, a scene folder, a folder of photos, a video, or with None the built-in scene.

    `settings` are the fields of `Config`. `out` is the run folder, by default a fresh one under runs/.
    `callback(run)` follows each step, and a true result finishes the run there. `watch(run)` is entered for
    as long as training lasts. Ctrl-C and SIGTERM save, and then take effect.
    """
    source, config = preparation.arguments(scene, settings)
    if tensorboard:
        require("tensorboard", "tensorboard")
    claimed = distributed.entered_on_first(claim, source, out, resume, overwrite)
    with _backend(config) as chosen, claimed as folder:
        start = preparation.read(folder, source, config, resume, overwrite)
        if start.done:
            return _already_trained(folder, start)
        run, trainer, scene = preparation.build(folder, start, chosen)
        with distributed.entered_on_first(watch, run, share=False):
            _train(trainer, Records(run, trainer, scene, start.save, tensorboard), callback)
            distributed.on_first(lambda: write_preview(run, scene))
        log.info("Saved %s after %d steps in %.0f s", folder, run.step, run.seconds)
    return run


def _train(trainer: Trainer, records: Records, callback: Callable[[Run], object] | None) -> None:
    """A signal waits for the end of the step and for the save."""
    with peers.needed(), signals.deferred() as received, records:
        interrupted = 0
        for _ in trainer.train(records.run.lock):
            records.after_step()
            interrupted = int(distributed.latest(max(received, default=0)))
            if interrupted or records.ask(callback):
                break
        records.conclude(finished=not interrupted)
    if interrupted := interrupted or max(received, default=0):
        signals.stop(interrupted)


@contextmanager
def _backend(config: Config) -> Iterator[backend.Backend]:
    """PyTorch's global state suits training within the block, and is the caller's again after it."""
    distributed.start()
    chosen = backend.choose(config.device, config.precision)
    with torch.random.fork_rng(devices=[chosen.device] if chosen.gpu else []), torch.enable_grad():
        torch.set_flush_denormal(True)  # Adam's moments of rarely seen parameters decay into slow denormals
        try:
            yield chosen
        finally:
            torch.set_flush_denormal(False)


def _already_trained(folder: Path, start: preparation.Start) -> Run:
    """Only what was damaged or never written is written."""
    save = start.save
    assert save
    distributed.on_first(lambda: checkpoint.repair(folder, save.folder))
    run = runs.load(folder, start.config.device, start.config.precision)
    if save.folder == folder:
        run.scene, run.data = start.scene.path, start.given
        if not distributed.on_first((folder / runs.PREVIEW).exists):
            distributed.on_first(lambda: write_preview(run, start.scene))
    log.info(
        "%s has trained %d steps in %.0f s already; a larger --steps or --seconds trains it further.",
        *(save.folder, save.position.step, save.position.seconds),
    )
    return run
