"""Open the encoding's frequencies one by one, which steadies a fit to few views (as in BARF and FreeNeRF).

`python examples/coarse_to_fine.py [STEPS]`
"""

import sys

import torch
import torch.nn.functional as F

import fastnerf

steps = int(sys.argv[1]) if sys.argv[1:] else 1000
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
scene = fastnerf.load_scene(None, fastnerf.Config(downscale=8, train_views=6))  # the built-in scene


def pixels(split: str, count: int) -> list[torch.Tensor]:
    """Origins, directions and premultiplied colours with alpha."""
    views = scene.splits[split]
    rows = [(*views.cameras.pixel_rays(i), views.image(i).flatten(0, 1)) for i in range(count)]
    return [torch.cat(parts).float().to(device) for parts in zip(*rows)]


origins, directions, rgba = pixels("train", 6)
renderer = fastnerf.Renderer(pos_freqs=10, view_dirs=False).to(device)
optimizer = torch.optim.Adam(renderer.parameters(), lr=2e-3)
for step in range(steps):
    opened = 2 + 8 * step / steps
    renderer.bands = (opened - torch.arange(10)).clamp(0, 1)
    renderer.update_grid(step, samples=8)
    batch = torch.randint(len(rgba), (256,), device=device)
    seen = renderer(origins[batch], directions[batch])
    loss = F.mse_loss(torch.cat([seen.rgb, seen.opacity[:, None]], dim=1), rgba[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

origins, directions, rgba = pixels("test", 1)
with torch.no_grad():
    error = F.mse_loss(renderer.eval()(origins, directions).rgb, rgba[:, :3])
print(f"PSNR on a new view: {-10 * error.log10():.1f}")
