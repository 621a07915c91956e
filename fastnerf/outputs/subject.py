"""Finding what the photos are of, and an orbit that keeps it in the frame. N counts points."""

from dataclasses import replace

import torch
from torch import Tensor

from fastnerf.core.cameras import Cameras, evenly_spaced
from fastnerf.core.crop import upright_axes
from fastnerf.core.space import Vector
from fastnerf.outputs import camera_paths
from fastnerf.outputs.depth import probe
from fastnerf.runs.run import Run

ALONE = 0.9  # if fewer rays than this share hit anything, the subject stands in empty space
KEPT_IN_VIEW = 0.75  # otherwise, at least this share of the photos show each part of it
VOTERS = 64
MARGIN = 1.08  # of the frame round the subject; a sample of rays misses its tips


def subject_points(run: Run, rays: int) -> Tensor:  # [N, 3] in the scene's coordinates
    """A sample of the subject's surface: all that is in a crop or stands alone, or what most photos show.

    Empty if there is no such thing, as in a room that was photographed from its middle.
    """
    train = run.cameras["train"]
    hits = probe(run, train, rays)[0]
    if not run.crop and (run.space.kind != "bounded" or len(hits) > ALONE * rays):
        framed = camera_paths.project(train.select(evenly_spaced(len(train), VOTERS)), hits).framed
        hits = hits[framed.float().mean(dim=0) >= KEPT_IN_VIEW]
    if len(hits) < 16:
        return hits[:0]
    centred = (hits - hits.mean(dim=0)).float()
    spacing = torch.cat([torch.cdist(part, centred).kthvalue(5).values for part in centred.split(1024)])
    return hits[spacing <= 3 * spacing.median()]  # lone hits are floaters


def bounds(run: Run, points: Tensor) -> Tensor:  # [N, 3] -> [2, 3] along the upright axes
    return torch.stack((points @ upright_axes(run.space).T).aminmax(dim=0))


def orbit(
    run: Run,
    frames: int,
    target: Vector | None = None,
    radius: float | None = None,
    elevation: float | None = None,
) -> tuple[Cameras, Tensor]:
    """An orbit and its target. With no `radius`, the lens widens until the subject fits, or fits a crop."""
    space, train = run.space, run.cameras["train"]
    aim = camera_paths.focus(space, train) if target is None else torch.tensor(target, dtype=torch.float64)
    zoom = 1.0
    if len(points := subject_points(run, rays=4096 if run.config.recipe == "fast" else 1024)):
        fill = _fill(camera_paths.orbit(space, train, 24, aim, radius, elevation), points)
        if target is None and (run.crop or fill > 1):
            aim = bounds(run, points).mean(dim=0) @ upright_axes(space)
            fill = _fill(camera_paths.orbit(space, train, 24, aim, radius, elevation), points)
        if radius is None and (run.crop or fill > 1):
            zoom = 1 / min(max(fill, 0.1), 2)
    cameras = camera_paths.orbit(space, train, frames, aim, radius, elevation)
    return replace(cameras, intrinsics=cameras.intrinsics * torch.tensor([zoom, zoom, 1, 1])), aim


def _fill(cameras: Cameras, points: Tensor) -> float:
    """The share of the frame's width or height that the points and their margin need."""
    xy, depth, _ = camera_paths.project(cameras, points)
    return MARGIN * float((2 * xy / cameras.sizes[:, None] - 1).abs().amax(dim=2).where(depth > 0, 0).max())
