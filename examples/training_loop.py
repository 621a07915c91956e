"""Train NeRF in a loop of your own: `python examples/training_loop.py [STEPS]`."""

import sys

import torch
import torch.nn.functional as F

import fastnerf

steps = int(sys.argv[1]) if sys.argv[1:] else 1000
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

views = fastnerf.load_scene(None, fastnerf.Config(downscale=8)).splits["train"]  # the built-in scene
rays = [views.cameras.pixel_rays(index) for index in range(len(views))]
origins, directions = (torch.cat(parts).float().to(device) for parts in zip(*rays))
rgba = torch.cat([views.image(index).flatten(0, 1) for index in range(len(views))]).to(device)

renderer = fastnerf.Renderer(box=(-1.5, -1.5, -1.5, 1.5, 1.5, 1.5)).to(device)
optimizer = torch.optim.Adam(renderer.parameters(), lr=2e-3)
for step in range(steps):
    renderer.update_grid(step, samples=8)
    batch = torch.randint(len(rgba), (256,), device=device)
    seen = renderer(origins[batch], directions[batch])
    # Colours are premultiplied on both sides, so opacity is simply a fourth channel.
    loss = F.mse_loss(torch.cat([seen.rgb, seen.opacity[:, None]], dim=1), rgba[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    error = F.mse_loss(renderer.eval()(origins[::101], directions[::101]).rgb, rgba[::101, :3])
print(f"PSNR on training pixels: {-10 * error.log10():.1f}")
