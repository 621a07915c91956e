"""Camera poses for plain photos or a video, by structure from motion."""

import hashlib
import json
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from fastnerf.core.errors import UserError, check_range
from fastnerf.core.files import atomic
from fastnerf.core.progress import track
from fastnerf.scenes import video
from fastnerf.scenes.capture import some
from fastnerf.scenes.colmap import CAPTURE_ADVICE, require_pycolmap, too_few
from fastnerf.scenes.images import MAX_IMAGES, ImageFile
from fastnerf.scenes.layouts import plain_photos

log = logging.getLogger(__name__)
MIN_IMAGES = 3
STAGE = re.compile(r"stage (\d+) (.+)")
STEP = re.compile(r"Processed file|Processing block|Registering image")  # in COLMAP's log


@dataclass(frozen=True)
class Registration:
    registered: list[str]
    unregistered: list[str]
    error: float  # mean reprojection error, in pixels

    def __str__(self) -> str:
        total = len(self.registered) + len(self.unregistered)
        text = (
            f"Registered {len(self.registered)}/{total} images; mean reprojection error {self.error:.2f} px."
        )
        return text + (f"\nNot registered: {some(self.unregistered, 50)}" if self.unregistered else "")


def estimate_poses(source: Path, out: Path, frames: int | None = None) -> Registration:
    """Write a scene in COLMAP's layout, with its own copy of the images, to the new folder `out`.

    A video gives at most `frames` images. `out/registration.json` lists which images were placed.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    photos = _checked_photos(source)
    check_range("--frames", frames, MIN_IMAGES, MAX_IMAGES)
    if photos and frames:
        raise UserError(f"--frames chooses among a video's frames, and {source} is a folder of photos.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Give a new folder for the scene.")
    require_pycolmap()
    with atomic(out) as scene, tempfile.TemporaryDirectory(dir=scene.parent) as scratch:
        images, model = scene / "images", scene / "sparse" / "0"
        images.mkdir(parents=True)
        model.mkdir(parents=True)
        originals = (
            _copy(photos, images)
            if photos
            else {
                file.name: file.name for file in video.extract_frames(source, images, frames or video.FRAMES)
            }
        )
        job = {
            "images": str(images),
            "model": str(model),
            "groups": _groups(images, list(originals)),
            "threads": torch.get_num_threads(),
        }
        result = _run_child(job, Path(scratch))

        models, total = result["models"], len(originals)
        tally = (
            "; ".join(f"{len(names)}/{total} in model {i}" for i, names in enumerate(models)) or f"0/{total}"
        )
        if not models or too_few(len(models[0]), total):
            raise UserError(f"Too few images of {source} could be registered: {tally}. {CAPTURE_ADVICE}")
        if any(set(other) - set(models[0]) for other in models[1:]):
            log.warning("The images fell into separate models (%s); keeping the first.", tally)
        left_out = sorted(originals.keys() - set(models[0]))
        report = Registration(
            [originals[n] for n in models[0]], [originals[n] for n in left_out], result["error"]
        )
        (scene / "registration.json").write_text(json.dumps(vars(report), indent=1))
    log.info("%s", report)
    return report


def fingerprint(source: Path) -> str:
    """A name for the poses of these photos or this video, which changes when their names or sizes do."""
    listed = [
        (path.name, path.stat().st_size) for path in ([source] if source.is_file() else plain_photos(source))
    ]
    return f"{source.resolve().stem}-{hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:8]}"


def _checked_photos(source: Path) -> list[ImageFile]:
    """The photos of a folder; none for a video."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a folder of photos or a video.")
    if source.is_file():
        if source.suffix.lower() not in video.SUFFIXES:
            raise UserError(
                f"{source} is neither a folder of photos nor a video ({', '.join(video.SUFFIXES)})."
            )
        return []
    photos = [ImageFile(path) for path in plain_photos(source)]
    if len(photos) < MIN_IMAGES:
        raise UserError(
            f"{source} holds {len(photos)} photos. Poses need at least {MIN_IMAGES}; 30 to 200 work best."
        )
    for photo in photos:
        photo.header  # noqa: B018 (refuses an unreadable file before any copying)
    return photos


def _copy(photos: list[ImageFile], folder: Path) -> dict[str, str]:
    """Copy photos as files that COLMAP reads, and return each copy's original name."""
    originals: dict[str, str] = {}
    for photo in track(photos, "Copying photos"):
        name = re.sub(r"[\s\\]|^#", "_", photo.path.name)  # COLMAP's lists are split at spaces
        name += "" if photo.header.ordinary else ".png"
        while (folder / name).exists():
            name = "_" + name
        if photo.header.ordinary:
            shutil.copyfile(photo.path, folder / name)
        else:
            Image.fromarray(photo.bytes(photo.header.size)).save(folder / name, compress_level=1)
        originals[name] = photo.path.name
    return originals


def _groups(folder: Path, names: list[str]) -> list[dict[str, Any]]:
    """Images of one size, camera and zoom share their intrinsics."""
    groups = defaultdict(list)
    for name in names:
        header = ImageFile(folder / name).header
        groups[header.size, header.camera].append(name)
    return [{"side": max(size), "names": members} for (size, _), members in groups.items()]


def _run_child(job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    (scratch / "job.json").write_text(json.dumps(job))
    command = [
        sys.executable,
        "-P",
        str(Path(__file__).with_name("sfm_child.py")),
        str(scratch / "job.json"),
    ]
    steps: Iterator[int] = iter(())
    last = ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    ) as child:
        try:
            for line in child.stdout or ():
                last = line.strip() or last
                if stage := STAGE.match(line):
                    steps = iter(())  # takes down the last stage's bar
                    log.info("%s", stage[2])
                    steps = track(range(int(stage[1])), stage[2])
                if stage or STEP.search(line):
                    next(steps, None)
            child.wait()
        finally:
            steps = iter(())
            child.kill()
    if child.returncode:
        raise UserError(
            f"COLMAP stopped with code {child.returncode}: {last}\n"
            "If memory ran out, try fewer or smaller images."
        )
    return json.loads((scratch / "result.json").read_bytes())
