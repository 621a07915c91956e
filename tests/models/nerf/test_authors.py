"""The authors' Lego networks give nerf-pytorch's colours and gradients."""

import numpy as np
import pytest
import torch

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf.models.nerf import PaperNerf
from fastnerf_kernels.nerf.layout import Tiling

NAMES = {str(i): f"dense{i}" for i in range(8)}
NAMES |= {"density": "alpha", "feature": "bottleneck", "view": "viewdirs", "colour": "rgb"}


def load_authors(model, data):
    for network, name in zip(model.networks, ("coarse", "fine")):
        file = np.load(data / "lego_trained" / f"{name}.npz")
        kinds = "kernel", "bias"
        network.load_layers(
            {k: [torch.from_numpy(file[f"{v}_{kind}"]) for kind in kinds] for k, v in NAMES.items()}
        )


def differentiate(data, backend, rays):
    """The fine colours, and the gradients that expected.npz has."""
    file = np.load(data / "lego_trained/expected.npz")
    origin, direction, target = (
        torch.from_numpy(file[name][rays]).to(backend.device) for name in ("origin", "direction", "target")
    )
    model = PaperNerf(Config(recipe="paper"), Space(), backend).to(backend.device)
    load_authors(model, data)
    passes = model.passes(model.space.rays(origin, direction), random=False)
    colours = [pixels.rgb + 1 - pixels.opacity[:, None] for pixels in passes]
    sum((rgb - target).square().mean() for rgb in colours).backward()
    return colours[-1].detach().cpu(), {
        f"grad_{name}_{NAMES[layer]}_kernel": network.weights[layer].grad.cpu()
        for network, name in zip(model.networks, ("coarse", "fine"))
        for layer in ("0", "view", "density")
    }


def compare(data, backend, every=1):
    """PSNR and each gradient's relative error. For only some rays, the true gradients are our fp32 ones."""
    true, rays = np.load(data / "lego_trained/expected.npz"), slice(None, None, every)
    colours, gradients = differentiate(data, backend, rays)
    psnr = float(-10 * (colours - torch.from_numpy(true["fine_rgb"][rays])).square().mean().log10())
    true = true if every == 1 else differentiate(data, Backend(torch.device("cpu")), rays)[1]
    exact = {name: torch.as_tensor(true[name]) for name in gradients}
    errors = {name: float((x - exact[name]).norm() / exact[name].norm()) for name, x in gradients.items()}
    print(f"{psnr:.1f} dB; worst gradient {max(errors.values()):.1e}")
    return psnr, errors


def test_fp32(data):
    psnr, errors = compare(data, Backend(torch.device("cpu")))
    assert psnr >= 100
    assert max(errors.values()) <= 4e-3, errors


@pytest.mark.parametrize("choice", range(2))
def test_fp16_kernels(data, device, choice):
    from fastnerf_kernels.interpreting_triton import INTERPRETED

    backend = Backend(device, torch.float16, True, Tiling.choices(device)[choice])
    # The interpreter would take a quarter of an hour over all 1024 rays.
    psnr, errors = compare(data, backend, 64 if INTERPRETED else 1)
    assert psnr >= 70
    assert len(errors) == 6 and max(errors.values()) <= (0.15 if INTERPRETED else 6e-2), errors
