"""Recover a photo's pose from a guess that is 5° off: `python examples/camera_pose.py RUN [STEPS]`."""

import math
import sys

import torch
import torch.nn.functional as F

import fastnerf

run, steps = fastnerf.load(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 300
renderer = fastnerf.Renderer.from_run(run).eval().requires_grad_(False)
device = next(renderer.parameters()).device
torch.manual_seed(0)

views = fastnerf.load_scene(run.scene, run.config).splits["test"]
rgba = views.image(0).flatten(0, 1).to(device)
origins, directions = (x.to(device) for x in views.cameras.pixel_rays(0))
centre = origins.new_tensor(run.space.centre)


def rotation(turn: torch.Tensor) -> torch.Tensor:
    """About the axis `turn`, by its length."""
    return torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3).to(turn), turn[None]))


# The guess is the true camera, swung about the scene. Six numbers must bring it back.
mistake = rotation(math.radians(5) * F.normalize(centre.new_tensor([1, -2, 2]), dim=0))
turn, shift = (torch.zeros_like(centre, requires_grad=True) for _ in range(2))
optimizer = torch.optim.Adam([turn, shift], lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
for _ in range(steps):
    batch, matrix = torch.randint(len(rgba), (256,), device=device), rotation(turn) @ mistake
    moved = (origins[batch] - centre) @ matrix.T + centre + shift / run.space.scale
    seen = renderer(moved, directions[batch] @ matrix.T)
    loss = F.mse_loss(torch.cat([seen.rgb, seen.opacity[:, None]], dim=1), rgba[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

cosine = ((rotation(turn.detach()) @ mistake).trace() - 1) / 2
print(f"Degrees off: {cosine.clamp(max=1).acos().rad2deg():.2f}")
