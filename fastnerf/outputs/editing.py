"""Editing trained DIVeR scenes without training again. Each edit writes a new run and changes no other."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.config import Box, checked_box
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError, check_range
from fastnerf.core.space import INNER, Space, Vector
from fastnerf.models.diver import Diver, StoredDiver, objects
from fastnerf.models.diver.part import Part, pack
from fastnerf.outputs import camera_paths
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf_kernels.diver.contraction_torch import region_of

log = logging.getLogger(__name__)
Source = Run | str | os.PathLike
MARGIN = 1.1  # for perspective, which enlarges the nearer end of a long row
STRAYS = 0.002  # share of the vertices on each side that cameras need not frame
SURROUND = 0.2  # how far around a box, as a share of its size, to look for its backdrop


@dataclass(frozen=True)
class Placed:
    """A run, scaled and rotated about the middle of its box and then moved, in its scene's coordinates."""

    run: Source
    move: Vector = (0.0, 0.0, 0.0)
    rotate: Vector = (0.0, 0.0, 0.0)  # degrees about x, then y, then z
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_range("--scale", self.scale, 0.001, 1000.0)
        for name, vector in (("--move", self.move), ("--rotate", self.rotate)):
            if len(vector) != 3 or not all(map(math.isfinite, vector)):
                raise UserError(f"{name} takes three finite numbers for each run, not {vector}")

    def matrix(self, middle: Tensor) -> Tensor:  # [3] -> [4, 4]
        turns = (
            torch.linalg.cross(torch.eye(3)[None], torch.eye(3)[:, None])
            * _doubles(self.rotate)[:, None, None]
        )
        x, y, z = torch.linalg.matrix_exp(turns.deg2rad())
        linear = self.scale * z @ y @ x
        return _affine(linear, middle + _doubles(self.move) - linear @ middle)


def compose(scenes: Sequence[Placed | Source], out: str | os.PathLike, device: str = "auto") -> Run:
    """Place several runs in one, each with its own decoder. They may overlap.

    The first run lends its background, surroundings and cameras. Those of a bounded run are drawn back
    until they frame the whole.
    """
    if not scenes:
        raise UserError("Give at least one run to compose.")
    runs.check_free(Path(out).expanduser())
    placed = [scene if isinstance(scene, Placed) else Placed(scene) for scene in scenes]
    opened = [_open(scene.run, device) for scene in placed]
    first, originals = opened[0]
    space = _without_ndc(first)
    to_model = _to_model(space)
    parts: list[Part] = []
    for scene, (run, own) in zip(placed, opened):
        own = _subject(run, own) if parts else own
        back = _to_model(run.space) @ (to_model @ scene.matrix(_middle(run))).inverse()
        own = [part.without_ndc(run.space) for part in own]
        parts += [replace(part, placement=(_placement(part) @ back)[:3].float()) for part in own]
    if space.kind == "unbounded":
        return _save(first, parts, space, first.cameras, Path(out).expanduser())

    points = _vertices([part for part in parts if not part.warp.contracted])
    before, after = _bounds(_vertices(originals), STRAYS), _bounds(points, STRAYS)
    zoom = MARGIN * float(after.diff(dim=0).max() / before.diff(dim=0).max())
    old_middle, new_middle = (_apply(to_model.inverse(), box.mean(dim=0)) for box in (before, after))
    cameras = {}
    for split, group in first.cameras.items():
        positions = new_middle + zoom * (group.poses[..., 3] - old_middle)
        cameras[split] = replace(group, poses=torch.cat([group.poses[..., :3], positions[..., None]], dim=2))
    lower, upper = map(tuple, _bounds(points).tolist())
    space = replace(
        first.space, lower=lower, upper=upper, near=zoom * first.space.near, far=zoom * first.space.far
    )
    return _save(first, parts, space, cameras, Path(out).expanduser())


def swap(run: Source, first: Box, second: Box, out: str | os.PathLike, device: str = "auto") -> Run:
    """Exchange the objects in two boxes, each a lowest and a highest corner in the scene's coordinates.

    Each object moves by the step between the boxes' middles, rounded to whole voxels. What runs on beyond a
    box, such as a floor, stays.
    """
    boxes = _doubles((checked_box("--first", first), checked_box("--second", second))).view(2, 2, 3)
    if (boxes[:, 0].amax(dim=0) < boxes[:, 1].amin(dim=0)).all():
        raise UserError("--first and --second overlap. Give each object a box of its own.")
    runs.check_free(Path(out).expanduser())
    source, parts = _open(run, device)
    to_model, straight = _to_model(source.space), [part.without_ndc(source.space) for part in parts]
    reach = [_reach(part, source.space, boxes) for part in straight]
    for name, held in zip(("--first", "--second"), (torch.cat(reach, dim=1) <= 1).any(dim=1)):
        if not held:
            extent = _bounds(_apply(to_model.inverse(), _vertices(straight))).flatten().tolist()
            raise UserError(
                f"The box {name} holds nothing. Move it within {' '.join(f'{x:.6g}' for x in extent)}."
            )
    index, *others = (i for i, distances in enumerate(reach) if (distances <= 1).any())
    if others:
        raise UserError("The boxes reach into different scenes of a composed run. Swap first, then compose.")

    part, distances = parts[index], reach[index].to(parts[index].grid.frame.device)
    middles = straight[index].local(_apply(to_model, boxes.mean(dim=1)).to(part.grid.frame))
    if straight[index].warp.contracted and region_of(middles).diff():
        raise UserError(
            "A box lies beyond the cube that has the detail, where voxels have another shape. "
            "Train with a --box that holds both objects."
        )
    step = ((middles[1] - middles[0]) * straight[index].grid.frame[3]).round().int()
    shifts, free = torch.zeros_like(part.grid.positions), (distances > 1).all(dim=0)
    for name, distance, sign in zip(("--first", "--second"), distances, (1, -1)):
        found = objects.segment(part, distance <= 1, free & (distance <= 1 + 2 * SURROUND))
        if not found.any():
            raise UserError(f"The box {name} holds only backdrop. Enlarge it to hold a whole object.")
        log.info("%s: moving %d of the %d voxels in the box", name, found.sum(), (distance <= 1).sum())
        shifts[found] = sign * step
    edited = [*parts[:index], objects.moved(part, shifts), *parts[index + 1 :]]
    return _save(source, edited, source.space, source.cameras, Path(out).expanduser())


def _open(source: Source, device: str) -> tuple[Run, list[Part]]:
    run = source if isinstance(source, Run) else runs.load(source, device)
    if not isinstance(run.model, Diver | StoredDiver):
        raise UserError(
            f"{run.folder or 'This'} is a NeRF run, and only DIVeR's voxels can be edited. "
            "Train the scene with --method diver64 or diver32."
        )
    return run, run.model.parts


def _middle(run: Run) -> Tensor:  # [3] in the scene's coordinates
    if run.space.kind == "forward":
        return camera_paths.focus(run.space, run.cameras["train"])
    return _apply(_to_model(run.space).inverse(), _doubles((run.space.lower, run.space.upper)).mean(dim=0))


def _without_ndc(run: Run) -> Space:
    """A space in which other scenes can stand beside the run's."""
    if (space := run.space).kind != "forward":
        return space
    (x, y, z), side = _middle(run).tolist(), 2 * INNER
    box = {"lower": (-side, -side, -side), "upper": (side, side, side)}
    return replace(space, kind="unbounded", centre=(x, y, z), near=space.near / 2, **box)  # type: ignore[arg-type]


def _subject(run: Run, parts: list[Part]) -> list[Part]:
    """Of a walk-around, only what is in its --box or its uncontracted cube."""
    space, box = run.space, run.config.box
    if space.kind != "unbounded":
        return parts
    corners = _doubles(box or ()).view(-1, 2, 3)
    kept = [
        _reach(part, space, corners)[0] <= 1
        if box
        else part.points(part.grid.positions + 0.5).abs().amax(dim=1) <= INNER
        for part in parts
    ]
    return [part.only(mask.to(part.grid.frame.device)) for part, mask in zip(parts, kept) if mask.any()]


def _reach(part: Part, space: Space, boxes: Tensor) -> Tensor:  # [B, 2, 3] -> [B, V]
    """How far each voxel lies from each box's middle, in its half sizes."""
    middles = _apply(_to_model(space).inverse(), part.points(part.grid.positions + 0.5))
    return ((middles - boxes.mean(dim=1, keepdim=True)) / boxes.diff(dim=1) * 2).abs().amax(dim=2)


def _save(source: Run, parts: list[Part], space: Space, cameras: dict[str, Cameras], out: Path) -> Run:
    model = Diver.stored(source.config, space, source.model.backend, pack(parts))  # all on one device
    run = Run(model, cameras, source.scene, None)
    run.history, run.images, run.data = source.history, source.images, source.data
    runs.create(out, run)
    log.info("Saved %s", out)
    return run


def _doubles(values: Sequence) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _affine(linear: Tensor, offset: Tensor) -> Tensor:  # [3, 3] and [3] -> [4, 4]
    return torch.cat([torch.column_stack([linear, offset]), _doubles([(0, 0, 0, 1)])])


def _apply(matrix: Tensor, points: Tensor) -> Tensor:  # [4, 4] and [..., 3] -> [..., 3] float64 on the CPU
    return F.linear(points.cpu().double(), matrix[:3, :3], matrix[:3, 3])


def _to_model(space: Space) -> Tensor:
    linear = space.scale * _doubles(space.rotation)
    return _affine(linear, -linear @ _doubles(space.centre))


def _placement(part: Part) -> Tensor:
    matrix = torch.eye(3, 4).double() if part.placement is None else part.placement.cpu().double()
    return _affine(matrix[:, :3], matrix[:, 3])


def _vertices(parts: list[Part]) -> Tensor:  # [P, 3] in model coordinates
    return torch.cat([part.points(part.grid.vertices).cpu().double() for part in parts])


def _bounds(points: Tensor, strays: float = 0) -> Tensor:  # [N, 3] -> [2, 3]
    """The lowest and highest corner, leaving out a share of the points at each end."""
    skipped = int(strays * len(points))
    return torch.stack([points.kthvalue(k, dim=0).values for k in (1 + skipped, len(points) - skipped)])
