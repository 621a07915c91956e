"""Choosing the folder that a fit trains in, and holding it, without ever taking one that has other uses."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fastnerf.core.errors import UserError
from fastnerf.core.files import PARTIAL
from fastnerf.runs import successor
from fastnerf.runs.format import CAMERAS, LOCK, MANIFEST, NEXT, POSED, check_free, read_manifest
from fastnerf.scenes import Scene


@contextmanager
def claim(
    source: Path | Scene | None, out: str | os.PathLike | None, resume: bool, overwrite: bool
) -> Iterator[Path]:
    """The folder must hold nothing of value, or be a run that may be reused."""
    scene, name = (source.path, source.name) if isinstance(source, Scene) else (source, _name(source))
    if scene is not None and Path(out or "runs").expanduser().resolve().is_relative_to(scene.resolve()):
        raise UserError(
            f"The run would be written into the scene, {scene.resolve()}. Give an --out outside it."
        )
    if overwrite and out is None:
        raise UserError("--overwrite needs an --out.")
    folder = _default_folder(name, resume) if out is None else Path(out).expanduser()
    if (folder / MANIFEST).exists():
        if not (resume or overwrite):
            raise UserError(
                f"{folder} already holds a run. Add --resume or --overwrite, or choose another --out."
            )
        if not (overwrite and (folder / CAMERAS).exists()):
            read_manifest(folder)  # another program's run.json gives no leave to replace its neighbours
    elif not folder.is_dir() or not all(map(_is_leftover, folder.iterdir())):
        check_free(folder)
    made = out is None or not folder.exists()
    lock = filelock.FileLock(folder / LOCK, timeout=0)  # the system frees it, even after kill -9
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another fit is running in {folder}. Stop it, or choose another --out.") from error
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}") from error
    try:
        for partial in [x for place in (".", POSED, NEXT) for x in (folder / place).glob(f"{PARTIAL}*")]:
            shutil.rmtree(partial)
        successor.promote(folder)
        yield folder
    finally:
        lock.release()
        with suppress(OSError):
            (folder / POSED).rmdir()  # empty if no poses were found
        if all(path.name == LOCK for path in folder.iterdir()):
            (folder / LOCK).unlink(missing_ok=True)
            if made:
                folder.rmdir()


def _name(scene: Path | None) -> str:
    if scene is None:
        return "builtin"
    scene = Path(os.path.abspath(scene))
    return scene.parent.name if scene.suffix == ".json" else scene.stem if scene.is_file() else scene.name


def _default_folder(name: str, resume: bool) -> Path:
    """A newly made folder among runs/NAME, runs/NAME-2 and so on; to resume, the last of them."""
    pattern = re.compile(re.escape(name) + r"(?:-([1-9]\d*))?")
    taken = [int(match[1] or 1) for path in Path("runs").glob("*") if (match := pattern.fullmatch(path.name))]
    number = max(taken, default=0) + (not (resume and taken))
    while True:
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir(parents=True, exist_ok=resume)
            return folder
        except FileExistsError:  # another fit took it just now
            number += 1


def _is_leftover(path: Path) -> bool:
    """Whether a fit that was killed before its manifest was written left this."""
    posed = path.name == POSED and (path.parent / LOCK).exists()
    return posed or path.name == LOCK or path.name.startswith(PARTIAL)
