"""Learn a shape from depths, at your own samples: `python examples/depth_supervision.py [STEPS]`."""

import sys

import torch
import torch.nn.functional as F

import fastnerf

steps = int(sys.argv[1]) if sys.argv[1:] else 500
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def scan(count: int) -> tuple[torch.Tensor, ...]:
    """What a depth sensor 2 away sees of a ball of radius 0.7: rays, stratified depths, and the truth."""
    origins = 2 * F.normalize(torch.randn(count, 3, device=device), dim=1)
    directions = F.normalize(0.6 * F.normalize(torch.randn_like(origins), dim=1) - origins, dim=1)
    closest = -(origins * directions).sum(dim=1)
    t = 1 + (torch.arange(24, device=device) + torch.rand(count, 1, device=device)) / 24
    return origins, directions, t, closest - (closest**2 - 2**2 + 0.7**2).sqrt()


renderer = fastnerf.Renderer(pos_freqs=2, view_dirs=False).to(device)
optimizer = torch.optim.Adam(renderer.parameters(), lr=1e-3)
for _ in range(steps):
    origins, directions, t, truth = scan(64)
    seen = renderer(origins, directions, t)
    spread = (seen.weights * (seen.t - truth[:, None]).abs()).sum(dim=1).mean()  # makes the surface thin
    loss = F.mse_loss(seen.depth, truth) + spread + (1 - seen.opacity).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    origins, directions, t, truth = scan(256)
    seen = renderer(origins, directions, t)
    surface = origins + truth[:, None] * directions
    agreement = F.cosine_similarity(renderer.normals(surface), surface).mean()
    print(f"Mean cosine of the normals with the truth: {agreement:.3f}")
    print(f"Mean depth error: {(seen.depth / seen.opacity - truth).abs().mean():.3f}")
