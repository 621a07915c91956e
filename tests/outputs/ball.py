"""A run whose field is a known ball, far from the origin, in each kind of space."""

import math

import torch
import torch.nn.functional as F

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.cameras import Cameras
from fastnerf.core.space import Space
from fastnerf.models.base import Drawable, Pixels
from fastnerf.runs.run import Run

KINDS = ("bounded", "forward", "unbounded")
CENTRE, RADIUS = torch.tensor([103.0, -48.0, 21.0]).double(), 6.0
TURN = ((0.0, 1.0, 0.0), (0.0, 0.0, 1.0), (1.0, 0.0, 0.0))  # the model's +z is the scene's +x


def ball(points):
    return 200.0 * ((points - CENTRE).norm(dim=-1) < RADIUS)


def colour(points):
    """Differs along every axis, so that a swapped one shows."""
    return (0.5 + 0.4 * (points - CENTRE) / RADIUS).clamp(0, 1).float()


class Field(Drawable):
    """Density and colour as functions of the scene's coordinates, drawn by quadrature."""

    def __init__(self, space, field, samples):
        super().__init__(Config(), space, Backend(torch.device("cpu")))
        self.field, self.samples = field, samples

    def density(self, points):
        return self.field(self.to_scene(points)).float()

    def render(self, rays):
        return self.render_between(rays, torch.tensor(0), torch.tensor(torch.inf))

    def render_between(self, rays, start, end):
        first, last = self.space.span(rays)
        first, last = first.maximum(start), last.minimum(end)
        step = (last - first).clamp(min=0)[:, None] / self.samples
        t = first[:, None] + step * (torch.arange(self.samples) + 0.5)
        points = self.to_scene(rays.origins[:, None] + t[..., None] * rays.directions[:, None])
        thickness = self.field(points).float() * step * rays.directions.norm(dim=1, keepdim=True)
        weights = (thickness - thickness.cumsum(1)).exp() * -(-thickness).expm1()
        return Pixels((weights[..., None] * colour(points)).sum(1), (weights * t).sum(1), weights.sum(1))

    def to_scene(self, points):
        points, space = points.double(), self.space
        if space.kind == "forward":
            depth = 2 / (1 - points[..., 2:]).clamp(min=1e-6)
            points = torch.cat([points[..., :2] * depth / torch.tensor(space.ndc), -depth], dim=-1)
        return points @ points.new_tensor(space.rotation) / space.scale + points.new_tensor(space.centre)


def looking(positions, target, up, size=(40, 30)):
    backward = F.normalize(positions - target, dim=1)
    right = F.normalize(torch.linalg.cross(up[None], backward), dim=1)
    poses = torch.stack([right, torch.linalg.cross(backward, right), backward, positions], dim=2)
    lens = torch.tensor([1.5 * size[0], 1.5 * size[0], size[0] / 2, size[1] / 2]).double()
    return Cameras(poses, lens.repeat(len(poses), 1), torch.tensor(size).repeat(len(poses), 1))


def ball_run(kind="bounded", field=ball, samples=128, arc=math.tau):
    turn, angle = torch.tensor(TURN).double(), torch.arange(12).double() * arc / 12
    ring = torch.stack([angle.cos(), angle.sin(), 0 * angle], dim=1)
    if kind == "forward":
        centre = CENTRE + torch.tensor([2.0, 1.0, 36.0]).double() @ turn
        frame = {"scale": 0.05, "ndc": (3.0, 4.0), "lower": (-1.5, -1.5, -1.0), "upper": (1.5, 1.5, 1.0)}
        space = Space(kind, tuple(centre.tolist()), TURN, near=28, far=44, up=TURN[1], **frame)
        cameras = looking(centre + 3 * ring @ turn, centre - 100 * turn[2], turn[1])
    else:
        centre = CENTRE - torch.tensor([3.0, 2.0, 1.0])
        space = Space(kind, tuple(centre.tolist()), TURN, scale=0.1, near=20, far=60, up=TURN[2])
        ring[:, 2] = torch.tensor([0.2, 0.7]).repeat(6)
        cameras = looking(centre + 40 * ring @ turn, centre, turn[2])
    return Run(
        Field(space, field, samples), {"train": cameras, "test": cameras.select([1, 4, 7])}, None, None
    )


def true_depth(cameras, index):
    """Depth of the ball at each pixel's centre; NaN off it, and near its rim."""
    width, height = cameras.sizes[index].tolist()
    xy = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5
    origins, directions = cameras.rays(torch.tensor([index]), xy)
    square = directions.square().sum(1)
    middle = ((CENTRE - origins) * directions).sum(1) / square
    miss = (origins + middle[:, None] * directions - CENTRE).norm(dim=1)
    depth = middle - ((RADIUS**2 - miss**2) / square).sqrt()
    return torch.where(miss < 0.9 * RADIUS, depth, torch.nan).view(height, width).numpy()
