"""Recognising what a path holds, and handing it to its reader."""

import logging
from collections.abc import Callable
from pathlib import Path

from fastnerf.core.errors import UserError
from fastnerf.scenes import colmap, llff, pose_folders, transforms, video
from fastnerf.scenes.capture import Capture, some
from fastnerf.scenes.foreign import foreign_poses
from fastnerf.scenes.geometry import faces_forward
from fastnerf.scenes.images import photos_under
from fastnerf.scenes.published import COLLECTIONS

log = logging.getLogger(__name__)
MARKERS = (
    "transforms_train.json (Blender), transforms.json (instant-ngp, nerfstudio), poses_bounds.npy (LLFF), "
    "sparse/ (COLMAP), or rgb/ with pose/ (NSVF, DeepVoxels)"
)


def read_capture(path: Path) -> Capture:
    if reader := _reader(path):
        return reader(path)
    if needs_poses(path):
        found = (
            "is a video" if path.is_file() else f"holds photos ({some([p.name for p in plain_photos(path)])})"
        )
        raise UserError(
            f"{path} {found} and no camera poses, such as {MARKERS}. "
            f"To estimate them, run: fastnerf poses {path} --out SCENE"
        )
    if path.is_dir() and (text := foreign_poses(path)):
        raise UserError(f"{text} Or estimate new ones: fastnerf poses {path} --out SCENE")
    if (path / "run.json").exists():
        raise UserError(
            f"{path} is a run, not a scene. To train it further: fastnerf fit --out {path} --resume"
        )
    if not path.exists():
        published = any(path.name in collection.scenes for collection in COLLECTIONS)
        hint = f"To fetch it, run: fastnerf download {path.name}" if published else "Give a scene's folder."
        raise UserError(f"{path} does not exist. {hint}")
    inside = sorted(path.iterdir()) if path.is_dir() else []
    found = (
        f"holds {some([entry.name for entry in inside], 8) or 'nothing'}" if path.is_dir() else "is a file"
    )
    nearby = [
        other for other in (*inside[:100], *path.absolute().parents[:2]) if other.is_dir() and _reader(other)
    ]
    hint = f" Did you mean {some(nearby)}?" if nearby else ""
    raise UserError(f"{path} is not a scene: it {found}. A scene is a folder with {MARKERS}.{hint}")


def needs_poses(path: Path | str | None) -> bool:
    """Whether `path` is a video or a folder of plain photos."""
    if path is None:
        return False
    path = Path(path).expanduser()
    if path.is_file():
        return path.suffix.lower() in video.SUFFIXES
    if _reader(path) or (path / "run.json").exists() or foreign_poses(path):
        return False
    # A folder of scenes or runs holds photos too.
    inner = {folder for photo in plain_photos(path) for folder in photo.parents if path in folder.parents}
    return bool(plain_photos(path)) and not any(_reader(f) or (f / "run.json").exists() for f in inner)


def plain_photos(folder: Path) -> list[Path]:
    return photos_under(folder / "images") or photos_under(folder)


def _reader(path: Path) -> Callable[[Path], Capture] | None:
    if path.is_file():
        if path.name == "transforms_train.json":
            return lambda file: transforms.read_blender(file.parent)
        return transforms.read_transforms if path.suffix.lower() == ".json" else None
    if (path / "transforms_train.json").is_file():
        return transforms.read_blender
    if (path / "transforms.json").is_file():
        return _read_transforms
    if (path / "poses_bounds.npy").is_file():
        return _read_llff_or_colmap
    if pose_folders.is_pose_folder(path):
        return pose_folders.read_pose_folder
    if colmap.has_model(path):
        return colmap.read_colmap
    return _read_deepvoxels_root if pose_folders.training_folders(path) else None


def _read_transforms(folder: Path) -> Capture:
    """A converter that takes `sparse/0` for the whole reconstruction may have listed only a fragment."""
    capture = transforms.read_transforms(folder / "transforms.json")
    listed = len({view.name for split in capture.splits.values() for view in split})
    if listed < 0.9 * len(plain_photos(folder)):
        counts = {place: colmap.count_images(place) for place in colmap.find_models(folder)}
        if counts and listed < 0.9 * counts[largest := max(counts, key=counts.__getitem__)]:
            log.warning(
                "%s lists only %d images, but the COLMAP model in %s has %d. To use them all, give that "
                "folder as the scene.",
                *(folder / "transforms.json", listed, largest, counts[largest]),
            )
    return capture


def _read_llff_or_colmap(folder: Path) -> Capture:
    """Forward-facing scenes are scored with LLFF's file; for the rest, COLMAP's model knows more."""
    if not colmap.find_models(folder):
        return llff.read_llff(folder)
    try:
        capture = llff.read_llff(folder)
    except UserError as error:
        log.warning("%s Reading the COLMAP model instead.", error)
    else:
        if faces_forward(capture):
            return capture
    return colmap.read_colmap(folder)


def _read_deepvoxels_root(root: Path) -> Capture:
    folders = pose_folders.training_folders(root)
    if len(folders) > 1:
        raise UserError(f"{root} holds several scenes. Give one of {some(folders, 8)}.")
    return pose_folders.read_pose_folder(folders[0])
