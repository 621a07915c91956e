"""`fit`: from a scene to a saved run."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from fastnerf.config import Config
from fastnerf.core import backend, distributed, peers
from fastnerf.core.errors import UserError, require
from fastnerf.models.select import model_class
from fastnerf.runs import check, claim
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene, load_scene, needs_poses, sfm
from fastnerf.training import checkpoint, defaults
from fastnerf.training.loop import Trainer
from fastnerf.training.monitor import Reporter, write_preview

log = logging.getLogger(__name__)
SAVE_SECONDS = 20  # leaves room for a slow step and the save itself, so that saves are under 30 s apart
REPORT_SECONDS = 0.5
STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def fit(
    scene: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    watch: Callable[[Run], AbstractContextManager] | None = None,
    **settings: Any,
) -> Run:
    """Train on a scene folder, a folder of photos, a video, or with None the built-in scene.

    `settings` are the fields of `Config`. `out` is the run folder, by default a fresh one under runs/.
    `watch(run)` is entered for as long as training lasts. Ctrl-C and SIGTERM save, and then take effect.
    """
    if unknown := settings.keys() - Config.__dataclass_fields__.keys():
        raise UserError(f"fit has no setting {min(unknown)!r}; fastnerf.Config lists them.")
    config, source = Config(**settings), None if scene is None else Path(scene).expanduser()
    if tensorboard:
        require("tensorboard", "tensorboard")
    distributed.start()
    chosen = backend.choose(config.device, config.precision)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[chosen.device] if chosen.gpu else []))
        stack.enter_context(torch.enable_grad())
        torch.set_flush_denormal(True)  # Adam's moments of rarely seen parameters decay into slow denormals
        stack.callback(torch.set_flush_denormal, False)
        folder = distributed.on_first(
            lambda: stack.enter_context(claim.claim(source, out, resume, overwrite))
        )
        run, data, trainer, done = _prepare(folder, source, config, chosen, resume)
        if done:
            log.info("%s has finished already; a larger --steps or --seconds trains it further.", folder)
        with ExitStack() as watching:
            if watch:
                distributed.on_first(lambda: bool(watching.enter_context(watch(run))))
            _train(run, trainer, tensorboard, done)
            distributed.on_first(lambda: write_preview(run, data))
        log.info("Saved %s after %d steps in %.0f s", folder, run.step, run.seconds)
    return run


def _prepare(
    folder: Path, source: Path | None, config: Config, chosen: backend.Backend, resume: bool
) -> tuple[Run, Scene, Trainer, bool]:
    """Read and check everything, changing nothing that an earlier run wrote."""
    asked, saved = config, resume and (folder / runs.RESUME).exists()
    if resume and not saved and (folder / runs.MODEL).exists():
        raise UserError(
            f"{folder} has a model but no {runs.RESUME}, so it cannot resume. Choose another --out."
        )
    if saved:
        manifest = runs.read_manifest(folder)
        config, source = defaults.resumed(config, manifest.config), source or manifest.scene
    if source is not None and needs_poses(source):
        photos, source = source, folder / runs.POSED / sfm.fingerprint(source)
        if saved and source != manifest.scene:
            raise UserError(f"Cannot resume {folder} on {photos}: it was trained on other images.")
        distributed.on_first(lambda: source.exists() or sfm.estimate_poses(photos, source))
    scene = load_scene(source, config)
    if saved and not runs.same_cameras(scene.splits["train"].cameras, runs.read_cameras(folder)["train"]):
        raise UserError(f"Cannot resume {folder} on {scene.name}: it was trained on other cameras.")
    space, cameras = manifest.space if saved else scene.space, scene.splits["train"].cameras
    model_class(config).complete(config, space, chosen, int(cameras.sizes.max()))  # refuses before the wait
    chosen = check.agreed(chosen, config, space, cameras)
    config, scene = defaults.plan(config, scene, chosen, builtin=source is None)
    if (config.batch_rays or 0) % distributed.size():
        raise UserError(f"--batch-rays {config.batch_rays} must divide among {distributed.size()} processes.")
    torch.manual_seed(config.seed)
    model = model_class(config)(config, space, chosen)
    model.begin(asked, int(scene.splits["train"].cameras.sizes.max()))
    if saved:
        trainer, done = checkpoint.restore(folder, model, scene)
    else:
        trainer, done = Trainer(model.to(chosen.device), scene), False
    splits = {name: split.cameras for name, split in scene.splits.items()}
    return Run(model, splits, source, folder, trainer.step, trainer.seconds), scene, trainer, done


@peers.needed()
def _train(run: Run, trainer: Trainer, tensorboard: bool, done: bool) -> None:
    with ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        stack.callback(setattr, trainer, "graph", None)  # it refers back to the trainer, and holds GPU memory
        saver = checkpoint.Saver(run, trainer)
        distributed.on_first(saver.begin)
        reporter = (
            stack.enter_context(Reporter(run, trainer, tensorboard)) if distributed.rank() == 0 else None
        )

        def save(finished: bool) -> None:
            assert reporter
            with run.lock:
                reporter.update()
                saver.save(finished)
            reporter.thumbnail()

        reported = saved = trainer.seconds
        stop = 0
        for _ in trainer.train(run.lock):
            run.step, run.seconds = trainer.step, trainer.seconds
            if stop := int(distributed.latest(max(signals, default=0))):
                break
            if reporter and trainer.seconds >= reported + REPORT_SECONDS:
                reported = trainer.seconds
                reporter.update()
            if trainer.seconds >= saved + SAVE_SECONDS:
                saved = trainer.seconds
                with trainer.clock.stopped():
                    distributed.on_first(lambda: save(finished=False))
        if not (stop or done):
            with run.lock:
                trainer.finish()
        distributed.on_first(lambda: save(finished=not stop))
    if stop := stop or max(signals, default=0):
        log.info("Stopped at step %d and saved %s. Repeat the command with --resume.", run.step, run.folder)
        raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect requests to stop in a list, so that they never land inside a step or a save."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOPS:
                if signal.getsignal(number) in (signal.SIG_IGN, None):  # as under nohup
                    continue
                stack.callback(signal.signal, number, signal.signal(number, lambda n, _: received.append(n)))
        yield received
