"""Writing files so that none is ever left half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastnerf.core import signals
from fastnerf.core.errors import UserError

PARTIAL = ".partial-"  # prefix of the folders that hold unfinished files


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes `path` if the block succeeds.

    An unwritable place fails on entry, so enter before any long work. The block may make a file, or a
    folder if `path` is absent or an empty folder.
    """
    try:
        if path.is_dir() and any(path.iterdir()):
            raise UserError(f"Cannot write {path}: it is a folder that holds other files")
        path.parent.mkdir(parents=True, exist_ok=True)
        with signals.unwinding(), tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as folder:
            partial = Path(folder, path.name)
            yield partial
            if partial.is_file():
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            elif path.is_dir():
                path.rmdir()  # Windows renames nothing onto a folder, even an empty one
            partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}") from error
