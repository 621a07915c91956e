"""Where rays stop, and pictures of it."""

import torch
from torch import Tensor

from fastnerf.core.cameras import Cameras
from fastnerf.models.base import Pixels
from fastnerf.outputs.metrics import to_bytes
from fastnerf.runs.run import Run

EMPTY = 0.01  # a ray less opaque than this has no depth
COLOURS = ((0.15, 0.1, 0.45), (0.15, 0.45, 0.7), (0.2, 0.75, 0.55), (0.95, 0.85, 0.25), (1.0, 0.97, 0.9))


def surface_depth(pixels: Pixels) -> Tensor:
    """Depth along the optical axis of what each ray hits, in the scene's units; zero for an empty ray."""
    return torch.where(pixels.opacity >= EMPTY, pixels.depth / pixels.opacity, 0)


def foreground(run: Run, pixels: Pixels) -> Tensor:  # [..., 3]
    """The colour of what each ray hits, with the background taken out."""
    opacity = pixels.opacity[..., None]
    return (pixels.rgb - (1 - opacity) * torch.tensor(run.space.background)) / opacity.clamp(min=1e-4)


def probe(run: Run, cameras: Cameras, rays: int) -> tuple[Tensor, Tensor]:  # [N, 3] float64 and [N]
    """Where a fixed random sample of the cameras' rays hits something opaque, and at what depth."""
    generator = torch.Generator().manual_seed(0)
    view = torch.arange(rays) * len(cameras) // rays
    origins, directions = cameras.rays(view, torch.rand(rays, 2, generator=generator) * cameras.sizes[view])
    pixels = Pixels(*(x.cpu() for x in run.render_rays(origins, directions)))
    depth, hit = surface_depth(pixels), pixels.opacity > 0.5
    return (origins + depth[:, None] * directions)[hit], depth[hit]


def depth_range(run: Run, depths: Tensor) -> tuple[float, float]:
    """Nearest and farthest depth worth a colour of their own."""
    depths = depths[depths > 0]
    if not len(depths):
        return run.space.near, run.space.far
    near, far = (float(depths.kthvalue(1 + int(share * (len(depths) - 1))).values) for share in (0.01, 0.99))
    return near, max(far, 1.001 * near)


def colour_depth(pixels: Pixels, near: float, far: float) -> Tensor:  # [H, W, 3] uint8
    """Pale when near and dark blue when far, evenly in disparity; fading to black with the opacity."""
    nearness = (1 / surface_depth(pixels) - 1 / far) / (1 / max(near, 1e-6 * far) - 1 / far)
    colours = torch.tensor(COLOURS).T[None]
    ramp = torch.nn.functional.interpolate(colours, 256, mode="linear", align_corners=True)[0].T
    return to_bytes(ramp[to_bytes(nearness).int()] * pixels.opacity[..., None])
