"""Fetching the NeRF paper's scenes."""

import logging
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import huggingface_hub

from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.core.progress import track
from fastnerf.scenes import load_scene
from fastnerf.scenes.published import COLLECTIONS

log = logging.getLogger(__name__)
REPOSITORY = "nerfbaselines/nerfbaselines-data"  # a data set on the Hugging Face hub
MAX_MEMBERS = 100_000


def download(name: str, data: Path = Path("data")) -> Path:
    """Fetch a scene unless it is there already, and return its folder. It appears whole or not at all."""
    collection = next((collection for collection in COLLECTIONS if name in collection.scenes), None)
    if collection is None:
        known = ", ".join(scene for collection in COLLECTIONS for scene in collection.scenes)
        raise UserError(f"There is no scene {name!r} to download. Choose from: {known}.")
    folder, credit = Path(data, collection.folder, name).expanduser(), collection.scenes[name]
    log.info("%s: %s", name, credit)
    if folder.exists() and any(folder.iterdir()):
        _check(folder, f"{folder} exists but is not a whole scene. Move it away and try again.")
        log.info("%s is already there.", folder)
        return folder
    archive = f"{collection.layout}/{name}.zip"
    with atomic(folder) as partial, tempfile.TemporaryDirectory(dir=partial.parent) as scratch:
        try:
            file = huggingface_hub.hf_hub_download(
                REPOSITORY, archive, repo_type="dataset", local_dir=scratch
            )
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            raise UserError(
                f"Cannot download {archive} from the Hugging Face data set {REPOSITORY} "
                f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0]}). "
                f"Check the connection, or unpack a copy from elsewhere into {folder}."
            ) from error
        try:
            _unpack(Path(file), partial)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UserError(f"The downloaded {archive} is damaged ({error}). Try again.") from error
        _check(partial, f"The downloaded {archive} does not hold a whole scene.")
        (partial / "CREDIT.txt").write_text(f"{credit}\nFrom {REPOSITORY}, {archive}.\n", encoding="utf-8")
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Extract the files under the archive's folder of the same name as `folder`."""
    with zipfile.ZipFile(archive) as zipped:
        members = [member for member in zipped.infolist() if not member.is_dir()]
        for member in members:
            path = PurePosixPath(member.filename)
            link = stat.S_ISLNK(member.external_attr >> 16)
            if link or path.is_absolute() or ".." in path.parts or {"\\", ":"} & set(member.filename):
                raise UserError(
                    f"{archive.name} holds the unsafe entry {member.filename!r}; nothing was unpacked."
                )
        size, free = sum(member.file_size for member in members), shutil.disk_usage(folder.parent).free
        if size > free or len(members) > MAX_MEMBERS:
            raise UserError(
                f"{archive.name} unpacks to {size / 1e9:.1f} GB in {len(members):,} files; "
                f"{free / 1e9:.1f} GB are free, and the limit is {MAX_MEMBERS:,} files."
            )
        for member in track([m for m in members if m.filename.startswith(f"{folder.name}/")], "Unpacking"):
            zipped.extract(member, folder.parent)


def _check(folder: Path, message: str) -> None:
    try:
        load_scene(folder)
    except UserError as error:
        raise UserError(f"{message} ({error})") from error
