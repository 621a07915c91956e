"""Camera paths, in the scene's own coordinates. F counts frames."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core import files
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.core.space import Space
from fastnerf.scenes.transforms import read_cameras

WIDEST_GAP = math.radians(100)  # an orbit turns back at an arc this wide that no camera saw from


def focus(space: Space, train: Cameras) -> Tensor:  # [3]
    """The point that paths and the viewer look at."""
    centre, rotation = _doubles(space.centre), _doubles(space.rotation)
    if space.kind == "forward":
        # NeRF's choice: a quarter of the way from far to near, in disparity.
        return centre - rotation[2] / (0.25 / (0.9 * space.near) + 0.75 / (5 * space.far))
    middle = centre + (_doubles(space.lower) + _doubles(space.upper)) / 2 @ rotation / space.scale
    # Nearest all optical axes; the pull towards the middle settles it when they are parallel.
    axes = F.normalize(train.poses[..., 2], dim=1)
    across = torch.eye(3) - axes[:, :, None] * axes[:, None]
    offset = (across @ (train.poses[..., 3] - middle)[..., None]).mean(dim=0)[:, 0]
    return middle + torch.linalg.solve(across.mean(dim=0) + 1e-3 * torch.eye(3), offset)


def orbit(
    space: Space,
    train: Cameras,
    frames: int,
    target: Tensor | None = None,
    radius: float | None = None,
    degrees: float | None = None,  # of elevation
) -> Cameras:
    """Within the arc that the training cameras cover; by default about the focus, at their median place."""
    target, up = focus(space, train) if target is None else target, F.normalize(_doubles(space.up), dim=0)
    east = F.normalize(torch.linalg.cross(up, torch.eye(3).double()[up.abs().argmin()]), dim=0)
    basis = torch.stack([east, torch.linalg.cross(up, east), up])
    x, y, z = ((train.poses[..., 3] - target) @ basis.T).unbind(1)
    distance = radius or max(float(x.hypot(y).hypot(z).median()), 1e-3 / space.scale)
    elevation = z.atan2(x.hypot(y)).median().clamp(-1.4, 1.4)  # straight down leaves "up" undefined
    if degrees is not None:
        elevation = _doubles((degrees,)).deg2rad()
    azimuths = y.atan2(x).sort().values
    gap, last = azimuths.diff(append=azimuths[:1] + math.tau).max(dim=0)
    azimuth = torch.arange(frames).double() * math.tau / frames
    if gap > WIDEST_GAP:
        half = (math.tau - gap) / 2
        azimuth = azimuths[last] - half + 0.9 * half * azimuth.sin()
    ring = torch.stack([azimuth.cos(), azimuth.sin(), elevation.tan().expand(frames)], dim=1)
    return _looking_at(target + distance * F.normalize(ring, dim=1) @ basis, target, up, train)


def spiral(space: Space, train: Cameras, frames: int) -> Cameras:
    """Two turns about the mean camera, within the spread of the training cameras."""
    if space.kind != "forward":
        raise UserError(f"A spiral is for forward-facing scenes, and this one is {space.kind}. Use an orbit.")
    centre, rotation = _doubles(space.centre), _doubles(space.rotation)
    radii = ((train.poses[..., 3] - centre) @ rotation.T).abs().quantile(0.9, dim=0)
    angle = torch.arange(frames).double() * 2 * math.tau / frames
    offsets = radii * torch.stack([angle.cos(), -angle.sin(), -(angle / 2).sin()], dim=1)
    return _looking_at(centre + offsets @ rotation, focus(space, train), rotation[1], train)


def tour(space: Space, train: Cameras, frames: int) -> Cameras:
    """The path that suits the space."""
    return (spiral if space.kind == "forward" else orbit)(space, train, frames)


def pinholes(poses: Tensor, focal: Tensor | float, size: Tensor) -> Cameras:  # [F, 3, 4], [2] or one, [2]
    """Equal cameras with a central principal point."""
    intrinsics = torch.cat([focal * torch.ones(2).double(), size / 2])
    return Cameras(poses, intrinsics.repeat(len(poses), 1), size.repeat(len(poses), 1))


def framed(cameras: Cameras, size: Tensor) -> Cameras:  # [2]
    """The cameras at another size, unstretched: another shape of image shows more to the sides, or above."""
    zoom = (size.double() / cameras.sizes).amin(dim=1, keepdim=True)
    focal, centre = cameras.intrinsics.split(2, dim=1)
    intrinsics = torch.cat([focal * zoom, (centre - cameras.sizes / 2) * zoom + size / 2], dim=1)
    return replace(cameras, intrinsics=intrinsics, sizes=size.repeat(len(cameras), 1))


def through(keys: Cameras, frames: int, subject: Tensor | None = None) -> Cameras:  # subject: [3]
    """A smooth path from the first key camera to the last, through all the others.

    If every key shows `subject`, what is interpolated is its place in the frame, so the path goes round it.
    """
    keys = framed(keys, keys.sizes[0])
    turns = _quaternions(keys.poses[..., :3])
    turns[1:] *= torch.where((turns[1:] * turns[:-1]).sum(dim=1) < 0, -1, 1).cumprod(dim=0)[:, None]
    rotations = _rotations(F.normalize(_spline(turns, frames), dim=1))
    if subject is not None and project(keys, subject[None]).framed.all():
        offsets = ((keys.poses[:, None, :, 3] - subject) @ keys.poses[..., :3])[:, 0]
        positions = subject[:, None] + rotations @ _spline(offsets, frames)[..., None]
    else:
        positions = _spline(keys.poses[..., 3], frames)[..., None]
    focal, centre = (
        _spline(keys.intrinsics[:, :2].log(), frames).exp(),
        _spline(keys.intrinsics[:, 2:], frames),
    )
    poses, intrinsics = torch.cat([rotations, positions], dim=2), torch.cat([focal, centre], dim=1)
    return replace(keys.select([0] * frames), poses=poses, intrinsics=intrinsics)


class Projection(NamedTuple):
    xy: Tensor  # [F, N, 2] in pixels
    depth: Tensor  # [F, N]
    framed: Tensor  # [F, N] whether it is in the image


def project(cameras: Cameras, points: Tensor) -> Projection:  # [N, 3]
    """Where points appear to each camera, if its lens does not distort."""
    local = (points - cameras.poses[:, None, :, 3]) @ cameras.poses[..., :3] * _doubles((1, -1, -1))
    focal, centre = cameras.intrinsics[:, None].split(2, dim=2)
    xy, depth = local[..., :2] / local[..., 2:] * focal + centre, local[..., 2]
    return Projection(xy, depth, (depth > 0) & ((xy >= 0) & (xy < cameras.sizes[:, None])).all(dim=2))


def save(path: Path, cameras: Cameras) -> None:
    """Write pinhole cameras as a transforms-style JSON."""
    frames = [
        dict(zip(("fl_x", "fl_y", "cx", "cy", "w", "h"), lens + size), transform_matrix=[*pose, [0, 0, 0, 1]])
        for pose, lens, size in zip(*(x.tolist() for x in (cameras.poses, cameras.intrinsics, cameras.sizes)))
    ]
    with files.atomic(path) as partial:
        partial.write_text(json.dumps({"frames": frames}, indent=1))


def load(path: Path, train: Cameras) -> Cameras:
    """Read a transforms-style JSON. If it states no image size, it takes the training cameras'."""
    width, height = train.sizes[0].tolist()
    return read_cameras(path, (width, height))


def _looking_at(positions: Tensor, target: Tensor, up: Tensor, train: Cameras) -> Cameras:
    backward = F.normalize(positions - target, dim=1)
    right = F.normalize(torch.linalg.cross(up[None], backward), dim=1)
    poses = torch.stack([right, torch.linalg.cross(backward, right), backward, positions], dim=2)
    return pinholes(poses, train.intrinsics[0, :2], train.sizes[0])


def _spline(keys: Tensor, frames: int) -> Tensor:  # [K, C] -> [F, C]
    """Catmull-Rom, continued straight at both ends."""
    count = len(keys)
    if count == 1:
        return keys.repeat(frames, 1)
    padded = torch.cat([2 * keys[:1] - keys[1:2], keys, 2 * keys[-1:] - keys[-2:-1]])
    time = torch.linspace(0, count - 1, frames, dtype=torch.float64)
    segment = time.long().clamp(max=count - 2)
    t = (time - segment)[:, None]
    a, b, c, d = (padded[segment + offset] for offset in range(4))
    return b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)))


def _quaternions(rotations: Tensor) -> Tensor:  # [F, 3, 3] -> [F, 4] x, y, z, w
    """The top eigenvector of Davenport's matrix, which needs no special case near half a turn."""
    trace = rotations.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]
    axis = (rotations - rotations.mT)[:, [2, 0, 1], [1, 2, 0]][:, None]
    top = torch.cat([rotations + rotations.mT - trace * torch.eye(3), axis.mT], dim=2)
    return torch.linalg.eigh(torch.cat([top, torch.cat([axis, trace], dim=2)], dim=1)).eigenvectors[..., -1]


def _rotations(quaternions: Tensor) -> Tensor:  # [F, 4] -> [F, 3, 3]
    axis, w = quaternions[:, None].split(3, dim=2)
    identity = torch.eye(3).double()[None]
    cross = torch.linalg.cross(identity, axis)
    return identity + 2 * w * cross + 2 * cross @ cross


def _doubles(values: tuple) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
