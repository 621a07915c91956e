"""A run that is to replace another trains in the folder NEXT inside it, and moves up once it has finished."""

import shutil
from contextlib import suppress
from pathlib import Path

from fastnerf.core.errors import UserError
from fastnerf.runs.format import CROP, LOG, MODEL, NEXT, PREVIEW, RESUME, TENSORBOARD, read_manifest
from fastnerf.runs.tensors import read_position


def latest_save(folder: Path) -> Path | None:
    """The folder that training would carry on from."""
    return next((place for place in (folder / NEXT, folder) if (place / RESUME).exists()), None)


def begin(folder: Path, extending: bool) -> None:
    """Make an empty NEXT. One that extends the run takes over its curves."""
    place = folder / NEXT
    if place.exists():
        (place / RESUME).unlink(missing_ok=True)  # from here on, nothing reads it
        shutil.rmtree(place)
    place.mkdir()
    if extending and (folder / LOG).exists():
        shutil.copyfile(folder / LOG, place / LOG)
    if extending and (folder / TENSORBOARD).exists():
        shutil.copytree(folder / TENSORBOARD, place / TENSORBOARD)


def promote(folder: Path) -> None:
    """Move a finished successor up. Its model goes last, so after a crash the next call does the rest."""
    place = folder / NEXT
    if not _finished(place):
        return
    with suppress(UserError, FileNotFoundError):
        old, new = read_manifest(folder), read_manifest(place)
        if old.scene != new.scene and old.images.get("train") != new.images.get("train"):
            (folder / CROP).replace(folder / f"earlier-{CROP}")  # it would cut another scene
    for name in (MODEL, PREVIEW):  # the old model must never stand beside the new settings
        (folder / name).unlink(missing_ok=True)
    for path in sorted(place.iterdir(), key=lambda path: path.name == MODEL):
        if (folder / path.name).is_dir():
            shutil.rmtree(folder / path.name)
        path.replace(folder / path.name)
    place.rmdir()


def _finished(place: Path) -> bool:
    with suppress(UserError):
        return read_position(place / MODEL).finished
    return False
