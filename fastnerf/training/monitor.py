"""What a fit shows and logs: a progress bar or plain lines, metrics.jsonl, TensorBoard and the preview."""

import json
import logging
import math
import re
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fastnerf.core.errors import require
from fastnerf.core.files import atomic
from fastnerf.core.progress import LINE_SECONDS
from fastnerf.outputs.evaluation import compare
from fastnerf.outputs.metrics import psnr
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene
from fastnerf.training.loop import Trainer
from fastnerf.training.validation import Validation

log = logging.getLogger(__name__)
THUMBNAIL = {"cpu": 96, "cuda": 400}  # longest side of TensorBoard's previews


class Reporter(ExitStack):
    def __init__(self, run: Run, trainer: Trainer, scene: Scene, folder: Path, tensorboard: bool) -> None:
        super().__init__()
        self.run, self.trainer, self.path = run, trainer, folder / runs.LOG
        self.validation = Validation(scene, trainer.config.batch_rays or 0)
        self.last, self.last_line = (trainer.step, trainer.seconds), trainer.seconds - LINE_SECONDS
        self._forget_unsaved()
        self.board: Any = None
        if tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / runs.TENSORBOARD, purge_step=trainer.step + 1))
        console = Console(stderr=True)
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)
        self.task = self.bar.add_task("starting", total=1)
        if console.is_terminal:
            self.enter_context(self.bar)

    def update(self, validate: bool = False) -> None:
        """The only place where training reads from the device."""
        trainer, config = self.trainer, self.trainer.config
        steps, seconds = trainer.step - self.last[0], trainer.seconds - self.last[1]
        if not steps:
            return
        self.last = trainer.step, trainer.seconds
        figures = {
            "psnr": round(-10 * math.log10(max(float(trainer.error), 1e-10)), 3),
            "rays_per_second": round(steps * (config.batch_rays or 0) / max(seconds, 1e-9)),
            "loss_scale": float(trainer.optimizer.scale),
            "skipped": int(trainer.optimizer.skipped),
        }
        if validate and (score := self.validation.psnr(self.run)) is not None:
            figures["val_psnr"] = round(score, 3)
        line = {"step": trainer.step, "seconds": round(trainer.seconds, 3)} | figures
        self.run.metrics |= line
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)
        if self.board:
            for name, value in figures.items():
                self.board.add_scalar(
                    "val/psnr" if name == "val_psnr" else f"train/{name}", value, trainer.step
                )
        left = min(
            (config.steps - trainer.step) * seconds / steps if config.steps else math.inf,
            config.seconds - trainer.seconds if config.seconds else math.inf,
        )
        text = f"step {trainer.step}  PSNR {figures['psnr']:.2f} dB  {figures['rays_per_second']:,} rays/s  "
        text += f"{timedelta(seconds=round(max(left, 0)))} left"
        text += f"  held-out {self.run.metrics['val_psnr']:.2f} dB" if "val_psnr" in self.run.metrics else ""
        text += f"  ({figures['skipped']} non-finite steps skipped)" if figures["skipped"] else ""
        self.run.status = text
        with suppress(OSError):  # a terminal that has closed must not keep the run from being saved
            self.bar.update(self.task, description=text, completed=trainer.progress, refresh=True)
        if self.bar.disable and (trainer.seconds >= self.last_line + LINE_SECONDS or trainer.progress >= 1):
            self.last_line = trainer.seconds
            log.info(text)

    def thumbnail(self) -> None:
        if self.board:
            cameras = (self.run.cameras.get("val") or self.run.cameras["train"]).select([0])
            shrink = min(1, THUMBNAIL[self.run.model.backend.device.type] / int(cameras.sizes.max()))
            image = self.run.render_view(cameras.resized((cameras.sizes * shrink).ceil().long()), 0).rgb
            self.board.add_image("preview", image, self.trainer.step, dataformats="HWC")
            self.board.flush()

    def _forget_unsaved(self) -> None:
        """Drop lines for steps that a killed fit logged and never saved, and any that it damaged."""
        if self.path.exists():
            lines = re.finditer(
                r'^\{"step": (\d+),.*\}\n', self.path.read_text(errors="replace"), re.MULTILINE
            )
            kept = [line[0] for line in lines if int(line[1]) <= self.trainer.step]
            with atomic(self.path) as partial:
                partial.write_text("".join(kept))


def write_preview(run: Run, scene: Scene) -> None:
    """Save a render beside the truth, of a held-out view if there is one, and print its score."""
    assert run.folder
    splits = [(name, scene.splits[name]) for name in ("test", "val", "train") if name in scene.splits]
    name, split, index = next((n, s, i) for n, s in splits for i in range(len(s)) if s.has_image(i))
    pair, mask = compare(run, split, index), split.mask(index)
    with atomic(run.folder / runs.PREVIEW) as partial:
        iio.imwrite(partial, torch.cat(pair, dim=1).numpy())
    score = psnr(*pair, mask if mask is not None and mask.any() else None)
    kind = "Training" if name == "train" else "Held-out"
    log.info(
        "%s view %s: PSNR %.2f dB. Render and truth: %s",
        kind,
        split.names[index],
        score,
        run.folder / runs.PREVIEW,
    )
