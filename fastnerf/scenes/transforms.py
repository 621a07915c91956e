"""The JSON layouts: `transforms_train.json` (Blender) and `transforms.json` (instant-ngp, nerfstudio)."""

import json
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastnerf.core.cameras import Cameras, Lens
from fastnerf.core.errors import UserError
from fastnerf.scenes.capture import (
    BLACK,
    WHITE,
    Capture,
    View,
    cameras_of,
    checked_pose,
    fitted,
    full_size,
    read_limited,
    report_missing,
    some,
)
from fastnerf.scenes.images import MAX_PIXELS, Folders, Photo, Size, check_count

log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test")
LENS_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")  # the order of `distortion_params`
FOCAL_KEYS = {axis: (f"{axis}_fov", f"fl_{axis}", f"camera_angle_{axis}") for axis in "xy"}
CAMERA_KEYS = (*FOCAL_KEYS["x"], *FOCAL_KEYS["y"], "cx", "cy", "w", "h", *LENS_KEYS, "distortion_params")
NERFSTUDIO_KEYS = {"camera_model", "applied_transform", "ply_file_path", "train_filenames", "mask_path"}
OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0")  # instant-ngp's switches
PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


def read_blender(folder: Path) -> Capture:
    folders = Folders(folder)
    train = _load(folder / "transforms_train.json")
    splits = {"train": _views(train, folder / "transforms_train.json", folders)}
    for name in SPLITS[1:]:
        if (path := folder / f"transforms_{name}.json").is_file():
            splits[name] = _views(_load(path), path, folders, splits["train"][0].size)
    return Capture("blender", splits, folder, box=_box(train, folder / "transforms_train.json"))


def read_transforms(path: Path) -> Capture:
    document = _load(path)
    views = _views(document, path, Folders(path.parent))
    nerfstudio = NERFSTUDIO_KEYS & {*document, *document["frames"][0]}
    return Capture(
        "nerfstudio" if nerfstudio else "instant-ngp",
        _listed_splits(document, path, views),
        path.parent,
        box=_box(document, path),
        background=WHITE if nerfstudio else BLACK,
    )


def read_cameras(path: Path, size: Size) -> Cameras:
    """The cameras of a JSON file, in its order, without opening an image. `size` stands in if it has none."""
    document = _load(path, named=False)
    if not document["frames"]:
        raise UserError(f"{path} lists no frames.")
    return cameras_of(
        [_view(document, frame, size, f"{path}, frame {i}") for i, frame in enumerate(document["frames"])]
    )


def _load(path: Path, named: bool = True) -> dict[str, Any]:
    try:
        document = json.loads(read_limited(path))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise UserError(
            f"{path} is not valid JSON at line {error.lineno}, near {near!r}: {error.msg}. "
            "JSON allows no comments or trailing commas."
            if error.doc.strip()
            else f"{path} is empty."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    frames = document.get("frames") if isinstance(document, dict) else None
    if not isinstance(frames, list):
        raise UserError(f'{path} must hold an object with a list of "frames".')
    check_count(frames, path)
    for index, frame in enumerate(frames):
        if not isinstance(frame, dict) or (named and not isinstance(frame.get("file_path"), str)):
            raise UserError(f'{path}, frame {index}: a frame needs a "file_path" and a "transform_matrix".')
    return document


def _views(document: dict[str, Any], path: Path, folders: Folders, spare: Size | None = None) -> list[View]:
    """The file's views. Those without an image are dropped, or kept for rendering if given a `spare` size."""
    frames = document["frames"]
    if not frames and spare is None:
        raise UserError(f"{path} lists no frames.")
    if clashes := [
        k for k in CAMERA_KEYS if k in document and any(f.get(k, document[k]) != document[k] for f in frames)
    ]:
        log.warning("%s gives %s at the top and per frame; using each frame's own.", path, ", ".join(clashes))
    if len({str(frame["time"]) for frame in frames if "time" in frame}) > 1:
        raise UserError(
            f'{path} gives each frame a "time", as scenes that move do, and only still scenes can be '
            'modelled. Keep the frames of one time, or remove "time" if nothing moves.'
        )
    views, missing, unmapped = [], [], []
    for index, frame in enumerate(frames):
        where = f"{path}, frame {index}"
        name = _name(frame["file_path"])
        photo = _find(folders, name, where)
        if photo is None and spare is None:
            missing.append(f'"{frame["file_path"]}" ({os.path.abspath(folders.root / name)})')
            continue
        view = _view(document, frame, full_size(photo) if photo else spare or (0, 0), where)
        if photo:
            view = _masked(replace(view, picture=fitted(photo, view.size)), photo, frame, folders, where)
        if listed := frame.get("depth_file_path"):
            if depth := _find(folders, _name(str(listed)), where):
                view = replace(view, depth=depth.largest)
            else:
                unmapped.append(listed)
        views.append(view)
    report_missing(missing, len(frames), path)
    if unmapped:
        log.warning(
            "Skipping %d depth maps that %s lists, not found: %s", len(unmapped), path, some(unmapped)
        )
    return views


def _view(document: dict[str, Any], frame: dict[str, Any], size: Size, where: str) -> View:
    """A frame's camera. `size` stands in where the file states none."""
    # A frame that gives a focal length in any form overrides every form of it at the top.
    hidden = {key for keys in FOCAL_KEYS.values() if frame.keys() & keys for key in keys}
    keys = {key: value for key, value in document.items() if key not in hidden} | frame
    size = _size(keys, size, where)
    pose = checked_pose(frame.get("transform_matrix", frame.get("transform_matrix_start")), where)
    name = _name(str(frame.get("file_path", "")))
    return View(name, pose, _intrinsics(keys, size, where), size, None, _lens(keys, where))


def _name(value: str) -> str:
    return Path(value.strip().replace("\\", "/")).as_posix()


def _find(folders: Folders, name: str, where: str) -> Photo | None:
    try:
        return folders.find(folders.root / name)
    except OSError as error:
        raise UserError(f"{where}: cannot look for {name[:200]!r}: {error.strerror}.") from error


def _number(keys: dict[str, Any], key: str, default: float, where: str) -> float:
    value = keys.get(key)
    try:
        number = default if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e15:
        raise UserError(f'{where}: "{key}" must be a number within ±1e15, not {value!r:.80}.')
    return number


def _size(keys: dict[str, Any], default: Size, where: str) -> Size:
    width, height = (round(_number(keys, key, side, where)) for key, side in zip("wh", default))
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise UserError(f"{where}: the size {width}×{height} is not from 1 to {MAX_PIXELS:,} pixels.")
    return width, height


def _intrinsics(keys: dict[str, Any], size: Size, where: str) -> tuple[float, float, float, float]:
    fx, fy = (_focal(keys, axis, side, where) for axis, side in zip("xy", size))
    if not (fx or fy):
        raise UserError(f'{where}: no focal length. Give "camera_angle_x" in radians or "fl_x" in pixels.')
    return (
        fx or fy,
        fy or fx,
        _number(keys, "cx", size[0] / 2, where),
        _number(keys, "cy", size[1] / 2, where),
    )


def _focal(keys: dict[str, Any], axis: str, side: int, where: str) -> float:
    """In pixels, or zero if none is given."""
    for key, limit in zip(FOCAL_KEYS[axis], (180, math.inf, math.pi)):
        if keys.get(key) is not None:
            value = _number(keys, key, 0, where)
            if not 1e-6 < value < limit:
                unit = {180: "degrees below 180", math.pi: "radians below π"}.get(limit, "pixels")
                raise UserError(f'{where}: "{key}" is {value:g}; it must be a positive number of {unit}.')
            return value if limit == math.inf else side / 2 / math.tan(value / limit * math.pi / 2)
    return 0


def _lens(keys: dict[str, Any], where: str) -> Lens:
    switched = [key for key in OTHER_LENSES if keys.get(key) is not None and keys[key] is not False]
    model = switched[0] if switched else keys.get("camera_model") or "OPENCV"
    if model not in (*PERSPECTIVE, "OPENCV_FISHEYE"):
        raise UserError(
            f"{where}: the camera model {model!r} is not supported. "
            "Convert the images to perspective (OPENCV) or fisheye (OPENCV_FISHEYE) views."
        )
    if (listed := keys.get("distortion_params")) is not None:
        if not isinstance(listed, list) or len(listed) != len(LENS_KEYS):
            raise UserError(f'{where}: "distortion_params" must list {", ".join(LENS_KEYS)}.')
        keys = keys | dict(zip(LENS_KEYS, listed))
    terms = {key: _number(keys, key, 0, where) for key in LENS_KEYS}
    if model == "OPENCV_FISHEYE" or keys.get("is_fisheye") in (True, "true"):
        terms |= {"p1": 0, "p2": 0, "fisheye": 1}
    return Lens(**terms)


def _masked(view: View, photo: Photo, frame: dict[str, Any], folders: Folders, where: str) -> View:
    image = photo.largest
    listed = frame.get("mask_path")
    name = _name(
        str(listed) if listed else str(Path(view.name).parent / f"dynamic_mask_{image.path.stem}.png")
    )
    mask = _find(folders, name, where)
    if mask is None:
        if listed:
            raise UserError(f"{where}: the mask {folders.root / name} is missing.")
        return view
    image = photo.copies.get(mask.finest, image)
    (width, height), size = image.header.size, mask.largest.header.size
    if size not in ((width, height), view.size):
        raise UserError(
            f"The mask {mask.largest.path} is {size[0]}×{size[1]}, but its image {image.path} is "
            f"{width}×{height}. Make them the same size."
        )
    return replace(view, mask=mask, mask_ignores=not listed)


def _listed_splits(document: dict[str, Any], path: Path, views: list[View]) -> dict[str, list[View]]:
    known = {_name(frame["file_path"]) for frame in document["frames"]}
    splits = {}
    for split in SPLITS:
        key = f"{split}_filenames"
        if (listed := document.get(key)) is None:
            continue
        if not isinstance(listed, list):
            raise UserError(f'{path}: "{key}" must be a list of "file_path" values.')
        names = {_name(str(value)) for value in listed}
        if unknown := sorted(names - known):
            raise UserError(f'{path}: "{key}" lists {some(unknown)}, which no frame has as its "file_path".')
        splits[split] = [view for view in views if view.name in names]
    held_out = {view for split in splits.values() for view in split}
    return {"train": [view for view in views if view not in held_out]} | splits


def _box(document: dict[str, Any], path: Path) -> np.ndarray | None:
    """instant-ngp's box, unless it is enlarged to make room for a background."""
    try:
        enlargement = _number(document, "aabb_scale", 0, str(path))
        if enlargement > 1:
            return None
        if document.get("aabb") is not None:
            box = np.array(document["aabb"], dtype=np.float64).reshape(2, 3)
        elif enlargement == 1:
            offset = np.array(document.get("offset", 0.5), dtype=np.float64) * np.ones(3)
            box = np.stack([-offset, 1 - offset]) / (_number(document, "scale", 0.33, str(path)) or math.nan)
        else:
            return None
        if np.isfinite(box).all() and (box[0] < box[1]).all():
            return box
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(
        f'{path}: "aabb" must hold a lowest and a highest corner, "offset" one or three numbers, '
        'and "scale" a positive one.'
    )
