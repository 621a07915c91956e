"""The crop box that is saved with a run, and the run as seen through one."""

import json
import logging
from dataclasses import replace
from typing import Literal

from fastnerf.config import Box, checked_box
from fastnerf.core import files
from fastnerf.core.crop import Crop
from fastnerf.core.errors import UserError
from fastnerf.runs.format import CROP
from fastnerf.runs.run import Run

log = logging.getLogger(__name__)
Choice = Box | Literal["saved", "none"]


def cropped(run: Run, choice: Choice) -> Run:
    """A run that shares the model, and draws only what is in the box."""
    if isinstance(choice, str) and choice not in ("saved", "none"):
        raise UserError(f"--crop takes six numbers, saved or none, not {choice!r}")
    if not isinstance(choice, str):
        return replace(run, crop=Crop(checked_box("--crop", choice), run.space))
    crop = saved(run) if choice == "saved" else None
    if crop:
        log.info("Using the run's saved box, %s. For everything, give --crop none.", crop)
    return run if crop == run.crop else replace(run, crop=crop)


def saved(run: Run) -> Crop | None:
    if run.folder is None or not (file := run.folder / CROP).exists():
        return None
    try:
        return Crop(checked_box("box", json.loads(file.read_bytes())["box"]), run.space)
    except (ValueError, LookupError, TypeError, OverflowError, UserError) as error:
        raise UserError(f"{file} is damaged ({error}). Delete it, or give --crop.") from error


def save(run: Run, crop: Crop | None) -> None:
    if run.folder and crop:
        with files.atomic(run.folder / CROP) as partial:
            partial.write_text(json.dumps({"box": crop.box}) + "\n")
    elif run.folder:
        (run.folder / CROP).unlink(missing_ok=True)
