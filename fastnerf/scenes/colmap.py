"""The COLMAP layout: a sparse model beside `images/`.

pycolmap reads binary models, in child processes only. It trusts the counts in a damaged file, and its
OpenMP runtime can clash with PyTorch's.
"""

import json
import logging
import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fastnerf.core.cameras import Lens
from fastnerf.core.errors import UserError, require
from fastnerf.scenes.capture import FROM_CV, Capture, View, checked_pose, fitted, report_missing, some
from fastnerf.scenes.colmap_text import PARAMETERS, read_text_model
from fastnerf.scenes.images import Folders, check_count, photos_under

log = logging.getLogger(__name__)
PLACES = ("sparse", "colmap/sparse")
PARTS = ("cameras", "images")  # points3D is optional
CAPTURE_ADVICE = "Photos need texture, sharpness and about 70% overlap, taken while moving, not turning."
MIN_POINTS = 20  # fewer say nothing of the scene's extent
MIN_SEEN = 10  # or of one view's depths


def has_model(folder: Path) -> bool:
    return any((folder / place).is_dir() for place in PLACES) or not _missing_parts(folder)


def has_pycolmap() -> bool:
    return find_spec("pycolmap") is not None


def require_pycolmap() -> None:
    if not has_pycolmap():
        require("pycolmap", "colmap")


def too_few(registered: int, total: int) -> bool:
    """Whether a reconstruction has failed: a handful of images, and under half of them."""
    return registered < max(2, min(5, total / 2))


def find_models(folder: Path) -> list[Path]:
    return [place for place in _candidates(folder) if not _missing_parts(place)]


def count_images(place: Path) -> int:
    """Those of a model, or none if it cannot be read."""
    try:
        return len(_model(place)["images"])
    except UserError:
        return 0


def read_colmap(folder: Path) -> Capture:
    """`folder` is a scene's, or that of one of its models."""
    places = find_models(folder)
    if not places:
        place = min(reversed(_candidates(folder)), key=lambda place: len(_missing_parts(place)))
        raise UserError(
            f"{place} holds no complete COLMAP model: it lacks {', '.join(_missing_parts(place))} (or the "
            ".txt forms), so the reconstruction probably failed. "
            f"Try: fastnerf poses {folder / 'images'} --out SCENE"
        )
    models = {place: _model(place) for place in places}
    place = max(models, key=lambda place: len(models[place]["images"]))
    images = sorted(models[place]["images"], key=lambda image: image["name"])
    check_count(images, place)

    if places == [folder] and not photos_under(folder):
        above = Path(os.path.abspath(folder)).parents[:3]
        folder = next((parent for parent in above if any(parent.glob("images*/"))), folder)
    folders = Folders(folder)
    nested = (folder / "images").is_dir() or folders.reduced(folder / "images")
    root = folder / "images" if nested else folder
    views, missing = [], []
    for image in images:
        name = image["name"].replace("\\", "/")
        if (photo := folders.find(root / name)) is None:
            missing.append(str(root / name))
            continue
        where, size = f"{place}, image {name}", tuple(image["size"])
        intrinsics, lens = _camera(image["model"], image["parameters"], where)
        views.append(
            View(
                name,
                checked_pose(image["pose"], where) * FROM_CV,
                intrinsics,
                size,
                fitted(photo, size),
                lens,
                keypoints=np.reshape(image["keypoints"], (-1, 3)),
            )
        )
    report_missing(missing, len(images), place)
    _report_registered(root, views, {key: len(model["images"]) for key, model in models.items()}, place)

    points = np.reshape(models[place]["points"], (-1, 3))
    points = points[np.isfinite(points).all(axis=1)]
    ahead = [np.extract(np.greater(image["depths"], 0), image["depths"]) for image in images]
    depths = [np.percentile(seen, [1, 99]) for seen in ahead if len(seen) >= MIN_SEEN]
    return Capture(
        "colmap",
        {"train": views},
        folder,
        points=points if len(points) >= MIN_POINTS else None,
        depths=np.array(depths) if depths else None,
    )


def _candidates(folder: Path) -> list[Path]:
    parents = [folder / place for place in PLACES if (folder / place).is_dir()]
    inner = [place for parent in parents for place in (parent, *sorted(parent.iterdir())) if place.is_dir()]
    return inner if _missing_parts(folder) else [folder, *inner]


def _missing_parts(place: Path) -> list[str]:
    absent = [[part for part in PARTS if not (place / f"{part}.{kind}").is_file()] for kind in ("bin", "txt")]
    return [f"{part}.bin" for part in min(absent, key=len)]


def _model(place: Path) -> dict[str, Any]:
    if not all((place / f"{part}.bin").is_file() for part in PARTS):
        return read_text_model(place)
    require_pycolmap()
    script = Path(__file__).with_name("colmap_child.py")
    child = subprocess.run([sys.executable, "-P", script, place], capture_output=True, check=False)
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise UserError(
            f"pycolmap cannot read the model in {place} ({some(last) or f'exit code {child.returncode}'}). "
            "Its files may be damaged or cut short: copy or export them again."
        )
    model = json.loads(child.stdout)
    if model["problem"]:
        log.warning(
            "Using only the cameras of %s, as its points are unreadable (%s).", place, model["problem"]
        )
    return model


def _camera(
    model: str, values: dict[str, float], where: str
) -> tuple[tuple[float, float, float, float], Lens]:
    if model not in PARAMETERS:
        raise UserError(
            f"{where}: the camera model {model} is not supported. "
            "Run `colmap image_undistorter` and use its output."
        )
    fx, fy = (values.get(key, values.get("f", 0)) for key in ("fx", "fy"))
    if min(fx, fy) <= 0 or not all(map(math.isfinite, values.values())):
        raise UserError(
            f"{where}: the camera's parameters must be finite and its focal length positive: {values}"
        )
    renamed = {"k": "k1"} | ({"k4": "d1", "k5": "d2", "k6": "d3"} if model == "FULL_OPENCV" else {})
    terms = {renamed.get(key, key): value for key, value in values.items() if key[0] in "kp"}
    return (fx, fy, values["cx"], values["cy"]), Lens(**terms, fisheye=float("FISHEYE" in model))


def _report_registered(root: Path, views: list[View], counts: dict[Path, int], chosen: Path) -> None:
    stems = {(root / view.name).with_suffix("") for view in views}
    left_out = [file.relative_to(root) for file in photos_under(root) if file.with_suffix("") not in stems]
    total = len(views) + len(left_out)
    tally = "; ".join(f"{count}/{total} in {place}" for place, count in counts.items())
    if too_few(len(views), total):
        raise UserError(f"Too few images are registered: {tally}. {CAPTURE_ADVICE}")
    if len(counts) > 1:
        log.warning("Using the largest COLMAP model, %s. Images registered: %s.", chosen, tally)
    if left_out:
        log.warning("Images registered: %s. Not used: %s. %s", tally, some(left_out, 10), CAPTURE_ADVICE)
