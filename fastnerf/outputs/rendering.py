"""Rendering a camera path to a video or to frames."""

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from fastnerf.core import distributed, files
from fastnerf.core.cameras import Cameras, evenly_spaced
from fastnerf.core.errors import UserError, check_range
from fastnerf.core.progress import track
from fastnerf.core.space import Vector
from fastnerf.outputs import camera_paths, cropping, subject, writers
from fastnerf.outputs.depth import colour_depth, depth_range, foreground, probe, surface_depth
from fastnerf.outputs.metrics import to_bytes
from fastnerf.outputs.originals import check_not_original
from fastnerf.runs.run import Run

log = logging.getLogger(__name__)
VIDEOS = {".mp4": writers.mp4, ".gif": writers.gif}
TOUR_FRAMES = 120
MAX_FRAMES, MAX_SIDE = 1_000_000, 16_384  # the side is H.264's limit
RAW_DEPTH = "-depth.npy"
Frame = dict[str, np.ndarray]  # by the ending of the file that each array goes to


def render(
    run: Run,
    out: Path | str,
    path: Cameras | Path | str = "auto",
    frames: int | None = None,
    width: int | None = None,
    height: int | None = None,
    fps: float = 30,
    depth: bool = False,
    opacity: bool = False,
    alpha: bool = False,
    crop: cropping.Choice = "saved",
    target: Vector | None = None,
    radius: float | None = None,
    elevation: float | None = None,
) -> None:
    """Write the views along `path` to an .mp4, a .gif, one .png, or a new folder of PNG frames.

    `path` is "auto", "orbit", "spiral", a split's name, a transforms-style JSON, or cameras. Depth and
    opacity go beside `out`. Under torchrun every process calls this and takes its turn; the first writes.
    `alpha` leaves the background of PNGs transparent. `target`, `radius` and `elevation` set an orbit.
    """
    out = Path(out).expanduser()
    suffix = "" if out.is_dir() else out.suffix.lower()
    if suffix not in (*VIDEOS, ".png", ""):
        raise UserError(f"Cannot write {out}: --out takes .mp4, .gif, .png, or a folder with no extension")
    check_range("--fps", fps, 0.1, 1000)
    check_range("--frames", frames, 1, MAX_FRAMES)
    if alpha and suffix in VIDEOS:
        raise UserError(f"--alpha needs PNG frames, and {out} is a video. Give --out a .png or a folder.")
    path = _chosen_path(run, path, target, radius, elevation)
    run = cropping.cropped(run, crop)
    cameras = _cameras(run, path, frames, 1 if suffix == ".png" else TOUR_FRAMES)
    if suffix == ".png" and len(cameras) > 1:
        raise UserError(f"{out} holds one frame, not {len(cameras)}. Use --frames 1, or name a folder.")
    if suffix or width is not None or height is not None:
        cameras = camera_paths.framed(cameras, _size(cameras, width, height))
    check_range("A frame's longer side", int(cameras.sizes.max()), 1, MAX_SIDE)
    endings = [".png", *["-depth.png", RAW_DEPTH] * depth, *["-opacity.png"] * opacity]
    opened: dict[str, writers.Write] = {}

    def write(batch: list[Frame]) -> None:
        for frame in batch:
            for ending, writer in opened.items():
                writer(frame[ending])

    with ExitStack() as stack:
        distributed.on_first(lambda: opened.update(_open(stack, run, out, suffix, endings, cameras, fps)))
        if (
            path == "orbit"
        ):  # framing the subject takes rays, so it waits until the request is known to be good
            orbit = subject.orbit(run, len(cameras), target, radius, elevation)[0]
            cameras = camera_paths.framed(orbit, cameras.sizes[0])
        # One range for the whole path, so that the colours do not flicker.
        span = depth_range(run, probe(run, cameras, rays=1024)[1]) if depth else None
        encoder = stack.enter_context(ThreadPoolExecutor(1))  # encodes one frame while the next renders
        pending: Future = encoder.submit(write, [])
        for first in track(range(0, len(cameras), distributed.size()), "Rendering"):
            mine = distributed.share(range(len(cameras))[first : first + distributed.size()])
            batch = distributed.collect([_frame(run, cameras, index, span, opacity, alpha) for index in mine])
            pending.result()
            pending = encoder.submit(write, batch)
        pending.result()
    log.info("Wrote %s: %d frames of %d×%d", out, len(cameras), *cameras.sizes[0].tolist())


def _chosen_path(
    run: Run, path: Cameras | Path | str, target: Vector | None, radius: float | None, elevation: float | None
) -> Cameras | Path | str:
    check_range("--radius", radius, 1e-9, 1e12)
    check_range("--elevation", elevation, -89.0, 89.0)
    if target is not None and (len(target) != 3 or not all(map(math.isfinite, target))):
        raise UserError(f"--target takes three finite numbers, not {target}")
    aimed = any(setting is not None for setting in (target, radius, elevation))
    if path == "auto":
        return "spiral" if run.space.kind == "forward" and not aimed else "orbit"
    if aimed and path != "orbit":
        raise UserError("--target, --radius and --elevation have an effect only with --path orbit")
    return path


def _cameras(run: Run, path: Cameras | Path | str, frames: int | None, tour_frames: int) -> Cameras:
    train = run.cameras["train"]
    if isinstance(path, str):
        if path in ("orbit", "spiral"):
            return getattr(camera_paths, path)(run.space, train, frames or tour_frames)
        if path in run.cameras:
            return run.cameras[path].select(evenly_spaced(len(run.cameras[path]), frames))
    if not isinstance(path, Cameras):
        if not Path(path).expanduser().is_file():
            choices = ", ".join(["auto", "orbit", "spiral", *run.cameras])
            raise UserError(f"--path takes {choices} or a JSON file, and there is no file {path}")
        path = camera_paths.load(Path(path).expanduser(), train)
    if frames is None or frames == len(path):
        return path
    return camera_paths.through(path, frames, camera_paths.focus(run.space, train))


def _size(cameras: Cameras, width: int | None, height: int | None) -> torch.Tensor:
    """A side that is not given follows the first camera's shape."""
    check_range("--width", width, 1, MAX_SIDE)
    check_range("--height", height, 1, MAX_SIDE)
    w, h = cameras.sizes[0].tolist()
    zoom = width / w if width else (height or h) / h
    return torch.tensor([width or max(1, round(w * zoom)), height or max(1, round(h * zoom))])


def _open(
    stack: ExitStack, run: Run, out: Path, suffix: str, endings: list[str], cameras: Cameras, fps: float
) -> dict[str, writers.Write]:
    if not suffix:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise UserError(f"{out} exists. Frames go into a new or empty folder.")
        folder = stack.enter_context(files.atomic(out))
        folder.mkdir()
        return {ending: writers.numbered(folder, ending, len(cameras)) for ending in endings}
    opened = {}
    for ending in endings:
        file = out.with_name(out.stem + ending.replace(".png", out.suffix))
        check_not_original("--out", file, run.scene)
        if suffix == ".png":
            writer = writers.still(file)
        elif ending == RAW_DEPTH:
            writer = writers.npy(file, (len(cameras), *cameras.sizes[0].flip(0).tolist()))
        else:
            writer = VIDEOS[suffix](file, fps)
        opened[ending] = stack.enter_context(writer)
    return opened


def _frame(
    run: Run, cameras: Cameras, index: int, span: tuple[float, float] | None, opacity: bool, alpha: bool
) -> Frame:
    if not (span or opacity or alpha):
        return {".png": run.render_bytes(cameras, index).numpy()}
    pixels = run.render_view(cameras, index)
    frame = {".png": to_bytes(pixels.rgb)}
    if alpha:
        frame[".png"] = to_bytes(torch.cat([foreground(run, pixels), pixels.opacity[..., None]], dim=2))
    if span:
        frame |= {"-depth.png": colour_depth(pixels, *span), RAW_DEPTH: surface_depth(pixels)}
    if opacity:
        frame["-opacity.png"] = to_bytes(pixels.opacity)[..., None].repeat(1, 1, 3)
    return {ending: tensor.numpy() for ending, tensor in frame.items()}
