"""Depth and colour maps of a box, from where the training cameras stood, and what they say of points in it.

Points are in cells of a `Lattice`, which keeps float32 exact enough wherever the scene lies. N counts them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.cameras import Cameras
from fastnerf.core.crop import Crop
from fastnerf.core.progress import track
from fastnerf.outputs import camera_paths
from fastnerf.runs.run import Run

BAND = 4.0  # cells either side of a surface within which a map says how far it is
SURROUND = 0.3  # of the box, drawn with it: enough to stop rays at a floor, and no floaters by the cameras
FRONT = 0.25  # the least opacity that counts as a surface
CHUNK = 2**18  # points


@dataclass(frozen=True)
class Lattice:
    """Cubic cells that fill a box."""

    box: Crop
    resolution: int  # cells along the longest side

    @property
    def cell(self) -> float:
        return float(self.box.corners.diff(dim=0).max()) / self.resolution

    @property
    def shape(self) -> list[int]:  # in points
        return ((self.box.corners.diff(dim=0)[0] / self.cell).round().long().clamp(min=1) + 1).tolist()

    def to_scene(self, points: Tensor) -> Tensor:  # [N, 3] -> [N, 3] float64
        return (self.box.corners[0] + self.cell * points.double().cpu()) @ self.box.axes


class View(NamedTuple):
    eye: Tensor  # [3]
    matrix: Tensor  # [3, 3] from an offset from the eye to depth times (x, y, 1), with the image in ±1
    geometry: Tensor  # [2, H, W] depth in cells, and how squarely the surface faces the camera, from 0 to 1
    colour: Tensor  # [4, H, W] premultiplied by the last, which says whether the pixel shows a surface

    def look(
        self, points: Tensor, maps: Tensor
    ) -> tuple[Tensor, Tensor]:  # [N], and [C, N] of maps [C, H, W]
        """The depth of points, infinite for those out of view, and the maps' values there."""
        projected = (points - self.eye) @ self.matrix
        xy, depth = projected[:, :2] / projected[:, 2:].clamp(min=1e-6), projected[:, 2]
        values = F.grid_sample(maps[None], xy[None, None], padding_mode="border", align_corners=False)
        return depth.where((depth > 0) & (xy.abs().amax(dim=1) <= 1), torch.inf), values[0, :, 0]

    def hits(self) -> Tensor:  # [N, 3]
        """Where its rays stop, silhouettes aside."""
        row, column = ((self.colour[3] > 0) & (self.geometry[1] > 0.1)).nonzero(as_tuple=True)
        height, width = self.geometry.shape[1:]
        pixels = torch.stack([(2 * column + 1) / width - 1, (2 * row + 1) / height - 1, 1 + 0 * row], dim=1)
        return self.eye + self.geometry[0, row, column, None] * pixels @ self.matrix.inverse()


def scan(run: Run, lattice: Lattice) -> list[View]:
    """A GPU affords more views and sharper ones, and NeRF's paper recipe on a CPU only small ones."""
    gpu, slow = run.model.backend.gpu, (run.config.method, run.config.recipe) == ("nerf", "paper")
    count, side = (
        (64, min(2 * lattice.resolution, 1024)) if gpu else (24, lattice.resolution * 3 // (8 if slow else 4))
    )
    corners = lattice.box.corners
    grown = corners + SURROUND * corners.diff(dim=0).max() * torch.tensor([[-1], [1]])
    run = replace(run, crop=replace(lattice.box, box=tuple(grown.flatten().tolist())))
    cameras = _spread(_windows(run.cameras["train"], lattice.box, max(side, 32)), lattice.box, count)
    return [_view(run, camera, lattice) for camera in track(cameras, "Rendering depth")]


def distances(views: list[View], points: Tensor) -> tuple[Tensor, Tensor]:  # [N] each
    """The weighted sum of signed distances to the surface, in bands and at most one; and the weights' sum."""
    total, weights = torch.zeros_like(points[:, 0]), torch.zeros_like(points[:, 0])
    for view in views:
        depth, (surface, facing) = view.look(points, view.geometry)
        ahead = (surface - depth).div_(BAND)
        weight = facing * (ahead > -1)  # nothing is known of what lies well behind
        total.addcmul_(ahead.clamp_(-1, 1), weight)
        weights += weight
    return total, weights


def colours(views: list[View], points: Tensor, normals: Tensor) -> Tensor:  # [N, 3] each
    """A blend that favours the views which face each point and whose rays stop at it."""
    device, blends = views[0].eye.device, []
    for part, normal in zip(points.float().to(device).split(CHUNK), normals.float().to(device).split(CHUNK)):
        total = part.new_tensor([[0.5], [0.5], [0.5], [1]]).repeat(1, len(part)) * 1e-20  # grey, if none does
        for view in views:
            depth, values = view.look(part, torch.cat([view.geometry[:1], view.colour]))
            facing = (F.normalize(view.eye - part, dim=1) * normal).sum(dim=1).clamp(min=0)
            total.addcmul_(values[1:], (facing**4 + 1e-4) / (1 + (2 * (values[0] - depth) / BAND) ** 4))
        blends.append((total[:3] / total[3]).T.cpu())
    return torch.cat(blends).clamp(0, 1)


def _windows(train: Cameras, box: Crop, side: int) -> list[Cameras]:
    """The part of each camera's frame that shows the box, with `side` pixels along its longer side."""
    windows = []
    for index, (xy, depth, _) in enumerate(zip(*camera_paths.project(train, box.vertices))):
        size = train.sizes[index].double()
        low, high = xy.aminmax(dim=0) if (depth > 0).all() else (0 * size, size)
        low, high = low.clamp(min=0), high.minimum(size)
        if (depth > 0).any() and (high > low).all():
            zoom = side / (high - low).max()
            intrinsics = zoom * (train.intrinsics[index] - F.pad(low, (2, 0)))
            sizes = (zoom * (high - low)).round().long().clamp(min=2)
            windows.append(Cameras(train.poses[index][None], intrinsics[None], sizes[None]))
    return windows


def _spread(cameras: list[Cameras], box: Crop, count: int) -> list[Cameras]:
    """Each next camera is the one farthest round the box from those before."""
    sides = [F.normalize(camera.poses[0, :, 3] - box.vertices.mean(dim=0), dim=0) for camera in cameras]
    chosen, gaps = [], torch.full((len(cameras),), torch.inf, dtype=torch.float64)
    for _ in range(min(count, len(cameras))):
        chosen.append(index := int(gaps.argmax()))
        gaps = gaps.minimum((torch.stack(sides) - sides[index]).norm(dim=1))
        gaps[index] = -1
    return [cameras[index] for index in chosen]


@torch.no_grad()
def _first_surface(run: Run, origins: Tensor, directions: Tensor) -> Tensor:  # [R, 3] each -> [R, 5]
    """Colour, depth and opacity. Light sinks into a trained field, so its mean depth lies below the surface.

    The mean over what lies before that mean is on it, and ignores whatever shows through from behind.
    """
    assert run.crop
    origins, directions = (x.to(run.model.backend.device) for x in (origins, directions))
    with run.lock, run.model.backend.current():
        rays = run.space.rays(origins, directions)
        first, last = run.crop.span(rays)
        rgb, depth, opacity = run.model.render_between(rays, first, last)
        mean = (depth / opacity).where(opacity > FRONT, first)
        front = run.model.render_between(rays, first, mean)
    t = torch.where(front.opacity > FRONT, front.depth / front.opacity, mean)
    depth = run.space.depth(origins, directions, t, torch.ones_like(t))
    return torch.cat([rgb / opacity[:, None].clamp(min=FRONT), depth[:, None], opacity[:, None]], dim=1).cpu()


def _view(run: Run, camera: Cameras, lattice: Lattice) -> View:
    rotation, position = camera.poses[0].split(3, dim=1)
    (fx, fy, cx, cy), (width, height) = camera.intrinsics[0].tolist(), camera.sizes[0].tolist()
    eye = (lattice.box.axes @ position[:, 0] - lattice.box.corners[0]) / lattice.cell
    lens = [[2 * fx / width, 0, 0], [0, -2 * fy / height, 0], [1 - 2 * cx / width, 1 - 2 * cy / height, -1]]

    xy = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5
    chunks = (camera.rays(torch.tensor([0]), part) for part in xy.split(run.model.chunk_rays))
    pixels = torch.cat([_first_surface(run, *rays) for rays in chunks]).T.reshape(5, height, width)
    hit, beyond = pixels[4] > FRONT, float(eye.norm()) + 4 * lattice.resolution
    depth = (pixels[3] / lattice.cell).where(hit, beyond)
    # The steeper side of each pixel, so that both sides of a silhouette count for nothing.
    padded = F.pad(depth[None], (1, 1, 1, 1), mode="replicate")[0]
    across, down = padded[1:-1].diff(dim=1).abs(), padded[:, 1:-1].diff(dim=0).abs()
    slope = (fx * across[:, 1:].maximum(across[:, :-1])).hypot(fy * down[1:].maximum(down[:-1]))
    facing = 1 / (1 + (slope / depth.minimum(eye.norm() + lattice.resolution)) ** 2)
    colour = torch.cat([pixels[:3] * hit, hit[None]])
    fields = (
        eye,
        lattice.box.axes @ rotation @ rotation.new_tensor(lens),
        torch.stack([depth, facing]),
        colour,
    )
    return View(*(x.to(run.model.backend.device, torch.float32).contiguous() for x in fields))
