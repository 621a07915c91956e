"""Prints a binary COLMAP model as JSON. Run as a script by `colmap.py`; it never imports torch."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pycolmap

MAX_POINTS = 20_000  # enough for percentiles, and for a coarse map of each view's depth


def read(folder: Path) -> tuple[pycolmap.Reconstruction, str | None]:
    """The model, without its points if those are absent or cannot be read, and in that case why not."""
    problem = None
    if (folder / "points3D.bin").is_file():
        try:
            return pycolmap.Reconstruction(folder), None
        except Exception as error:  # C++ reports a damaged model through many exception types
            problem = f"{type(error).__name__}: {error}"
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.glob("*.bin"):
            shutil.copyfile(file, Path(scratch, file.name))
        Path(scratch, "points3D.bin").write_bytes(bytes(8))  # a count of zero
        return pycolmap.Reconstruction(scratch), problem


def describe(folder: str) -> dict[str, Any]:
    model, problem = read(Path(folder))
    points = {key: point.xyz for key, point in model.points3D.items()}
    tracked = {key for key, point in model.points3D.items() if point.track.length() > 1}
    images, sample = [], set(sorted(points)[:: len(points) // MAX_POINTS + 1])
    for image in map(model.images.__getitem__, model.reg_image_ids()):
        matrix, camera = image.cam_from_world().matrix(), model.cameras[image.camera_id]
        observed = {p.point3D_id: p for p in image.get_observation_points2D()}
        keys = tracked.intersection(observed)
        depths = np.reshape([points[key] for key in sorted(keys)], (-1, 3)) @ matrix[2, :3] + matrix[2, 3]
        images.append(
            {
                "name": image.name,
                "pose": image.cam_from_world().inverse().matrix().tolist(),
                "model": camera.model.name,
                "size": [camera.width, camera.height],
                "parameters": dict(zip(camera.params_info.split(", "), camera.params.tolist())),
                "depths": depths.tolist(),
                "keypoints": [[*observed[key].xy.tolist(), key] for key in sorted(keys & sample)],
            }
        )
    return {"images": images, "points": [points[key].tolist() for key in sorted(sample)], "problem": problem}


def limit_memory(folder: str) -> None:
    """Make a damaged count fail at once instead of filling the machine."""
    if sys.platform == "linux":
        process = psutil.Process()
        size = sum(file.stat().st_size for file in Path(folder).iterdir() if file.is_file())
        limit = process.memory_info().vms + 2**30 + 20 * size
        soft, hard = process.rlimit(psutil.RLIMIT_AS)
        if soft == psutil.RLIM_INFINITY or limit < soft:
            process.rlimit(psutil.RLIMIT_AS, (limit, hard))


if __name__ == "__main__":
    try:
        limit_memory(sys.argv[1])
        json.dump(describe(sys.argv[1]), sys.stdout)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
