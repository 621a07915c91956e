"""What every reader returns, and the pieces that readers share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from fastnerf.core.cameras import Cameras, Lens
from fastnerf.core.errors import UserError
from fastnerf.core.space import Vector
from fastnerf.scenes.images import ImageFile, Photo, Size, check_size, fits

log = logging.getLogger(__name__)
WHITE, BLACK = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0)
MAX_TEXT_BYTES = 128 * 2**20
FROM_CV = np.array([1, -1, -1, 1])  # multiplies a pose whose axes are right, down, forward


class Source(Protocol):
    def bytes(self, size: Size) -> np.ndarray:
        """[H, W, 4] uint8 straight RGBA."""

    def floats(self, size: Size) -> np.ndarray:
        """[H, W, 4] float32 premultiplied."""


class Picture(Protocol):
    """A `Photo`, or a view of the built-in scene."""

    @property
    def finest(self) -> int: ...

    def size(self, full: Size, downscale: int) -> Size: ...

    def source(self, downscale: int) -> Source: ...


@dataclass(frozen=True, eq=False)
class View:
    name: str
    pose: np.ndarray  # [3, 4] camera to world; axes right, up, backward
    intrinsics: tuple[float, float, float, float]  # fx, fy, cx, cy at `size`
    size: Size  # the size that the pose describes: downscale 1
    picture: Picture | None  # None for a pose that is only to be rendered
    lens: Lens = Lens()  # noqa: RUF009 (a tuple)
    mask: Photo | None = None
    mask_ignores: bool = False  # whether nonzero means "ignore" instead of "use"
    depth: ImageFile | None = None  # a map of millimetres along the optical axis
    keypoints: np.ndarray | None = None  # [N, 3] x and y at `size`, and the number of the point seen there

    @property
    def photo(self) -> Photo:
        """The picture of a view that is known to have a stored one."""
        assert isinstance(self.picture, Photo)
        return self.picture


@dataclass(frozen=True, eq=False)
class Capture:
    layout: str
    splits: dict[str, list[View]]  # only "train" if the scene has no split of its own
    root: Path | None = None  # the scene's folder
    bounded: bool = False  # whether the layout is one of objects
    box: np.ndarray | None = None  # [2, 3] around the content
    points: np.ndarray | None = None  # [N, 3] on the content
    depths: np.ndarray | None = None  # [V, 2] nearest and farthest content in the views that know them
    sampled: bool = False  # whether those were measured on a few patches, and may miss some content
    background: Vector = WHITE  # behind transparent pixels


def cameras_of(views: Sequence[View]) -> Cameras:
    """The cameras at downscale 1."""
    pinholes = all(view.lens == Lens() for view in views)
    return Cameras(
        poses=torch.from_numpy(np.stack([view.pose for view in views]).astype(np.float64)),
        intrinsics=torch.tensor([view.intrinsics for view in views], dtype=torch.float64),
        sizes=torch.tensor([view.size for view in views]),
        distortion=None if pinholes else torch.tensor([view.lens for view in views], dtype=torch.float64),
    )


def check_lenses(views: Sequence[View]) -> None:
    """Refuse distortion that folds the image over, well inside its corners, where no ray would be right."""
    distinct = {(view.lens, view.intrinsics, view.size): view for view in views if any(view.lens)}
    for (lens, (fx, fy, _, _), (width, height)), view in distinct.items():
        radius = np.linspace(0, 10, 1000)
        above, below = (np.polyval([*terms[::-1], 1], radius**2) for terms in (lens[:4], lens[4:7]))
        observed = radius * above / np.where(below == 0, 1e-30, below)
        reach = observed[np.argmax(np.diff(observed, append=-np.inf) < 0)]
        if reach < 0.8 * max(width / fx, height / fy) / 2:
            raise UserError(
                f"The lens distortion of {view.name} folds over inside the image, so it cannot be undone: "
                f"{lens}. Check that it suits the camera model, or calibrate again."
            )


def full_size(photo: Photo) -> Size:
    """The size at downscale 1, for layouts that state none."""
    width, height = photo.largest.header.size
    return width * photo.finest, height * photo.finest


def fitted(photo: Photo | None, size: Size) -> Photo | None:
    """The photo, checked against the size that its camera describes.

    Files that were reduced in place, by a whole factor, become the copy at that downscale.
    """
    if photo is None:
        return None
    factor = round(size[0] / photo.largest.header.size[0])
    if photo.finest == 1 and factor > 1 and fits(photo.largest.header.size, size, factor):
        return Photo({factor: photo.largest})
    check_size(photo.largest, size, photo.finest)
    return photo


def checked_pose(matrix: object, where: str) -> np.ndarray:  # [3, 4]
    """A 3×4 or 4×4 matrix as a pose, with any uniform scale taken out of its axes."""
    try:
        full = np.array(matrix, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        full = np.empty(0)
    if full.shape not in ((3, 4), (4, 4)) or not (np.abs(full) < 1e30).all():
        raise UserError(f"{where}: a pose must be a 4×4 matrix of finite numbers, listed by rows.")
    if len(full) == 4 and np.abs(full[3, :3]).max() > 1e-4:
        raise UserError(f"{where}: the pose's last row is not 0 0 0 1. Is the matrix transposed?")
    pose = full[:3]
    scale = np.cbrt(np.linalg.det(pose[:, :3]))
    if scale <= 0 or np.abs(pose[:, :3].T @ pose[:, :3] / scale**2 - np.eye(3)).max() > 0.02:
        raise UserError(f"{where}: the pose's axes are not a rotation; one may be mirrored or stretched.")
    if abs(scale - 1) > 1e-4:
        pose[:, :3] /= scale
    return pose


def read_limited(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise UserError(f"{path} is {size / 2**20:,.0f} MiB; the limit is {MAX_TEXT_BYTES // 2**20} MiB.")
    return path.read_bytes()


def report_missing(missing: Sequence[str], listed: int, where: Path) -> None:
    """Carry on without the images that a file lists in vain, unless that is all of them."""
    if missing and len(missing) == listed:
        raise UserError(
            f"None of the {listed} images that {where} lists exists: {some(missing)}. "
            "Put the images there, or make the paths relative to the scene's folder."
        )
    if missing:
        log.warning(
            "Skipping %d of %d images that %s lists, not found: %s",
            len(missing),
            listed,
            where,
            some(missing),
        )


def some(items: Sequence[object], most: int = 3) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
