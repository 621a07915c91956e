"""The layouts with `rgb/`, `pose/` and `intrinsics.txt`: NSVF and DeepVoxels."""

import math
from pathlib import Path

import numpy as np

from fastnerf.core.errors import UserError
from fastnerf.scenes.capture import (
    FROM_CV,
    Capture,
    View,
    checked_pose,
    full_size,
    read_limited,
    report_missing,
    some,
)
from fastnerf.scenes.images import Folders, Photo, check_count

BOX_PADDING = 0.05  # of the longest side, all round: published boxes can cut the object
DEEPVOXELS_SPLITS = {"train": "train", "val": "validation", "test": "test"}
Shot = tuple[str, np.ndarray, Photo | None]  # name, pose and image


def is_pose_folder(folder: Path) -> bool:
    return (folder / "pose").is_dir()


def training_folders(root: Path) -> list[Path]:
    """DeepVoxels' `train/` or `train/SCENE/` folders under a root."""
    return sorted(pose.parent for pattern in ("train/pose", "train/*/pose") for pose in root.glob(pattern))


def read_pose_folder(folder: Path) -> Capture:
    rows = _rows(folder / "intrinsics.txt")
    prefixed = any(path.name.startswith(("0_", "1_")) for path in (folder / "pose").iterdir())
    sized = any(len(row) == 2 for row in rows[1:])
    if prefixed or not sized or (folder / "bbox.txt").exists():
        return _nsvf(folder, rows)
    return _deepvoxels(folder, rows)


def _nsvf(folder: Path, rows: list[list[float]]) -> Capture:
    if len(rows) == 1 and len(rows[0]) in (9, 16):
        rows = np.reshape(rows, (math.isqrt(len(rows[0])), -1)).tolist()
    if len(rows) in (3, 4) and all(len(row) == len(rows) for row in rows) and rows[1][1] != 0:
        intrinsics = rows[0][0], rows[1][1], rows[0][2], rows[1][2]
    elif len(rows[0]) in (3, 4):
        intrinsics = rows[0][0], rows[0][0], rows[0][1], rows[0][2]
    else:
        intrinsics = 0, 0, 0, 0
    if min(intrinsics[:2]) <= 0:
        raise UserError(f"{folder / 'intrinsics.txt'} must hold a camera matrix, or start with `f cx cy`.")
    shots = _shots(folder)
    size = next(full_size(photo) for *_, photo in shots if photo)
    views = [
        View(name, pose, intrinsics, full_size(photo) if photo else size, photo)
        for name, pose, photo in shots
    ]
    three = any(view.name.startswith("2_") for view in views)
    held_out = {"1_": "val", "2_": "test"} if three else {"1_": "test"}
    splits: dict[str, list[View]] = {"train": [], "val": [], "test": []}
    for view in views:
        splits[held_out.get(view.name[:2], "train")].append(view)
    splits["train"] = _photographed(splits["train"], folder)
    return Capture("nsvf", splits, folder, bounded=True, box=_box(folder / "bbox.txt"))


def _deepvoxels(folder: Path, rows: list[list[float]]) -> Capture:
    focal, height = rows[0][0], next(row[0] for row in rows[1:] if len(row) == 2)
    if min(focal, height) <= 0:
        raise UserError(f"{folder / 'intrinsics.txt'}: the focal length and the height must be positive.")
    folder = folder.absolute()
    root, places = folder, {"train": folder}
    if "train" in (folder.name, folder.parent.name):
        root, scene = (folder.parent, "") if folder.name == "train" else (folder.parents[1], folder.name)
        places = {split: root / name / scene for split, name in DEEPVOXELS_SPLITS.items()}
    splits: dict[str, list[View]] = {}
    for split, place in places.items():
        if not is_pose_folder(place):
            continue
        shots = _shots(place, optional=split != "train")
        spare = next((full_size(photo) for *_, photo in shots if photo), None) or splits["train"][0].size
        splits[split] = []
        for name, pose, photo in shots:
            size = full_size(photo) if photo else spare
            f = focal * size[1] / height
            splits[split].append(View(name, pose, (f, f, size[0] / 2, size[1] / 2), size, photo))
    splits["train"] = _photographed(splits["train"], folder)
    return Capture("deepvoxels", splits, root, bounded=True)


def _shots(folder: Path, optional: bool = False) -> list[Shot]:
    """Every pose, paired with its image by stem or, where no stem matches and the counts agree, by order."""
    folders = Folders(folder)
    files = sorted(path for path in (folder / "pose").glob("*.[tT][xX][tT]") if path.name[0] != ".")
    check_count(files, folder / "pose")
    images = folders.files(folder / "rgb")
    photos = [folders.find(folder / "rgb" / file.stem) for file in files]
    # Matching stems prove the pairs, so a stray text file among them needs no reading.
    strays = {
        file for file, photo in zip(files, photos) if not photo and not any(map(str.isdigit, file.stem))
    }
    files, photos = (
        [f for f in files if f not in strays],
        [p for f, p in zip(files, photos) if f not in strays],
    )
    names = [file.stem for file in files]
    if not any(photos) and len(images) == len(files):
        photos, names = [folders.find(image) for image in images], [image.stem for image in images]
    if not any(photos) and (images or not optional):
        raise UserError(
            f"{folder / 'rgb'} holds {len(images)} images ({some([image.name for image in images])}) and "
            f"{folder / 'pose'} {len(files)} poses ({some([file.name for file in files])}). "
            "Give each image and its pose the same name."
        )
    poses = []
    for file in files:
        numbers = [number for row in _rows(file) for number in row]
        poses.append(
            checked_pose([numbers[i : i + 4] for i in range(0, len(numbers), 4)], str(file)) * FROM_CV
        )
    return list(zip(names, poses, photos))


def _photographed(views: list[View], folder: Path) -> list[View]:
    report_missing([f"rgb/{view.name}" for view in views if not view.picture], len(views), folder / "pose")
    return [view for view in views if view.picture]


def _box(path: Path) -> np.ndarray | None:
    if not path.exists():
        return None
    numbers = [number for row in _rows(path) for number in row]
    box = np.resize(numbers, (2, 3))
    if len(numbers) not in (6, 7) or (box[0] >= box[1]).any():
        raise UserError(f"{path} must hold `xmin ymin zmin xmax ymax zmax`, and may end with a voxel size.")
    return box + np.array([[-BOX_PADDING], [BOX_PADDING]]) * np.ptp(box, axis=0).max()


def _rows(path: Path) -> list[list[float]]:
    """The lines of a text file of numbers, without blank ones and `#` comments."""
    try:
        lines = read_limited(path).decode("utf-8-sig").splitlines()
        rows = [[float(word) for word in words] for line in lines if (words := line.split("#")[0].split())]
    except ValueError as error:
        raise UserError(f"{path} must be UTF-8 text with numbers separated by spaces: {error}") from error
    if not rows or not all(math.isfinite(number) for row in rows for number in row):
        raise UserError(f"{path} is empty, or holds a number that is not finite.")
    return rows
