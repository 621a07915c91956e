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
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from fastnerf.core.errors import UserError, check_range
from fastnerf.core.files import atomic
from fastnerf.core.progress import track
from fastnerf.scenes import video
from fastnerf.scenes.capture import some
from fastnerf.scenes.colmap import CAPTURE_ADVICE, require_pycolmap, too_few
from fastnerf.scenes.images import MAX_IMAGES, ImageFile, photo_names
from fastnerf.scenes.layouts import plain_photos
from fastnerf.scenes.masks import check_shape, find_masks

log = logging.getLogger(__name__)
MIN_IMAGES = 3
LOOKALIKE = (
    "Two sides of the subject seem to look alike. Take smaller steps, name the photos in order, and keep "
    "some of the surroundings in view."
)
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


def estimate_poses(
    source: Path, out: Path, frames: int | None = None, masks: Path | str | None = None
) -> Registration:
    """Write a scene in COLMAP's layout, with its own copy of the images, to the new folder `out`.

    A video gives at most `frames` images. `out/registration.json` lists which images were placed. Only the
    nonzero parts of the photos' masks, in the folder `masks` or one beside them, are matched.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    photos = _checked_photos(source)
    check_range("--frames", frames, MIN_IMAGES, MAX_IMAGES)
    if photos and frames:
        raise UserError(f"--frames chooses among a video's frames, and {source} is a folder of photos.")
    found = masks_of(source, masks)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Give a new folder for the scene.")
    require_pycolmap()
    with atomic(out) as scene, tempfile.TemporaryDirectory(dir=scene.parent) as scratch:
        images, model = scene / "images", scene / "sparse" / "0"
        images.mkdir(parents=True)
        model.mkdir(parents=True)
        if photos:
            originals = _copy(photos, {p: m for p, m in zip(photos, found) if m}, scene)
        else:
            originals = {f.name: f.name for f in video.extract_frames(source, images, frames or video.FRAMES)}
        job = {
            "images": str(images),
            "masks": str(scene / "masks") if any(found) else "",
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
            advice = LOOKALIKE if result["creases"] else CAPTURE_ADVICE
            raise UserError(f"Too few images of {source} could be registered: {tally}. {advice}")
        if result["creases"] and (len(models[0]) < total or not result["sound"]):
            creases = [f"{originals[a]} to {originals[b]}" for a, b in result["creases"]]
            log.warning("Check the cameras from %s. %s", some(creases), LOOKALIKE)
        if any(set(other) - set(models[0]) for other in models[1:]):
            log.warning("The images fell into separate models (%s); keeping the first.", tally)
        left_out = sorted(originals.keys() - set(models[0]))
        report = Registration(
            [originals[n] for n in models[0]], [originals[n] for n in left_out], result["error"]
        )
        (scene / "registration.json").write_text(json.dumps(vars(report), indent=1))
    log.info("%s", report)
    return report


def masks_of(source: Path, named: Path | str | None) -> list[ImageFile | None]:
    """The mask of each of a folder's photos, or nothing if it has none."""
    if named and source.is_file():
        raise UserError(f"--masks are paired with photos by name, and {source} is a video.")
    photos = [] if source.is_file() else plain_photos(source)
    found = find_masks(photos, source, str(Path(named).expanduser()) if named else None) if photos else []
    return [mask.largest if mask else None for mask in found]


def fingerprint(source: Path, masks: Iterable[ImageFile | None] = ()) -> str:
    """A name for the poses of these photos or this video, which changes when their names or sizes do."""
    files = [source] if source.is_file() else plain_photos(source)
    listed = [(path.name, path.stat().st_size) for path in files + [mask.path for mask in masks if mask]]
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


def _copy(photos: list[ImageFile], masks: dict[ImageFile, ImageFile], scene: Path) -> dict[str, str]:
    """Copy photos and their masks as files that COLMAP reads, and return each copy's original name."""
    # Photos that share a lens must lie the same way round, which those with mixed EXIF tags do not.
    mixed = len({photo.header.orientation for photo in photos}) > 1
    originals: dict[str, str] = {}
    if masks:
        log.info("Matching only the nonzero parts of %d masks.", len(masks))
    for photo, original in zip(track(photos, "Copying photos"), photo_names([p.path for p in photos])):
        turn = mixed and photo.header.orientation != 1
        suffix = photo.path.suffix.lower()
        kept = photo.header.ordinary and not turn
        lossy = suffix in (".jpg", ".jpeg", ".heic", ".heif")
        name = re.sub(r"[\s\\]|^#", "_", original)  # COLMAP's lists are split at spaces
        name += "" if photo.header.ordinary else ".jpg" if lossy else ".png"
        while (scene / "images" / name).exists():
            name = Path(name).with_name("_" + Path(name).name).as_posix()
        (copy := scene / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        if kept:
            shutil.copyfile(photo.path, copy)
        else:
            image = _turned(Image.fromarray(photo.bytes(photo.header.size)), photo, turn)
            image.convert("RGB" if lossy else "RGBA").save(
                copy, exif=image.getexif(), quality=97, subsampling=0, compress_level=1
            )
        if masks:
            matte = Image.new("L", photo.header.size, 255)
            if photo in masks:
                check_shape(masks[photo], photo)
                matte = masks[photo].matte(photo.header.size)
            (copy := scene / "masks" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            _turned(matte, photo, turn).save(copy)
        originals[name] = original
    return originals


def _turned(image: Image.Image, photo: ImageFile, upright: bool) -> Image.Image:
    """The image with the photo's EXIF tags, and turned upright by them if asked."""
    image.info["exif"] = photo.exif()
    return ImageOps.exif_transpose(image) if upright else image


def _groups(folder: Path, names: list[str]) -> list[dict[str, Any]]:
    """Images of one folder, size, camera and zoom share their intrinsics."""
    groups = defaultdict(list)
    for name in names:
        header = ImageFile(folder / name).header
        groups[header.size, header.camera, Path(name).parent].append(name)
    return [{"side": max(size), "names": members} for (size, *_), members in groups.items()]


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
