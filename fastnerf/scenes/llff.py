"""The LLFF layout: `poses_bounds.npy` beside `images/` or its reduced copies."""

from pathlib import Path

import numpy as np

from fastnerf.core.errors import UserError
from fastnerf.scenes.capture import Capture, View, checked_pose, fitted
from fastnerf.scenes.images import Folders, check_count


def read_llff(folder: Path) -> Capture:
    path = folder / "poses_bounds.npy"
    table = _table(path)
    folders = Folders(folder)
    places = [folder / "images", *(place for _, place in sorted(folders.reduced(folder / "images").items()))]
    place = next((place for place in places if folders.files(place)), places[0])
    files = folders.files(place)
    if len(files) != len(table):
        raise UserError(
            f"{place} holds {len(files)} images, but {path} has {len(table)} poses. It pairs them by order "
            "and stores no names: keep exactly the images that COLMAP registered."
        )
    views = []
    for index, (file, matrix) in enumerate(zip(files, table[:, :15].reshape(-1, 3, 5))):
        where = f"{path}, row {index}"
        height, width, focal = matrix[:, 4].tolist()
        if min(height, width) < 1 or focal <= 0:
            raise UserError(f"{where}: height, width and focal length must be positive, not {matrix[:, 4]}.")
        pose = checked_pose(matrix[:, [1, 0, 2, 3]] * [1, -1, 1, 1], where)
        size = round(width), round(height)
        photo = fitted(folders.find(places[0] / file.name), size)
        views.append(View(file.name, pose, (focal, focal, size[0] / 2, size[1] / 2), size, photo))
    return Capture("llff", {"train": views}, folder, depths=table[:, 15:])


def _table(path: Path) -> np.ndarray:  # [V, 17]
    try:
        table = np.lib.format.open_memmap(
            path, mode="r"
        )  # mapped, so the shape is checked before any reading
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a NumPy array of numbers: {error}") from error
    if table.ndim != 2 or table.shape[1] != 17 or not len(table) or table.dtype.kind not in "fiu":
        raise UserError(
            f"{path} must hold 17 numbers for each image; it is {table.dtype} of shape {table.shape}."
        )
    check_count(table, path)
    values = np.array(table, dtype=np.float64)
    good = np.isfinite(values).all(axis=1) & (values[:, 15] > 0) & (values[:, 15] <= values[:, 16])
    if not good.all():
        raise UserError(
            f"{path}, row {good.argmin()}: values must be finite and end with depths 0 < near ≤ far."
        )
    return values
