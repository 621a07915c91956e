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


def compare(data, backend, rays):
    """PSNR against the expected fine colours and, with every ray, each stored gradient's relative error."""
    file = np.load(data / "lego_trained/expected.npz")
    origin, direction, target, expected = (
        torch.from_numpy(file[name][rays]).to(backend.device)
        for name in ("origin", "direction", "target", "fine_rgb")
    )
    model = PaperNerf(Config(recipe="paper"), Space(), backend).to(backend.device)
    load_authors(model, data)
    whole = len(origin) == len(file["origin"])
    with torch.set_grad_enabled(whole):
        passes = model.passes(model.space.rays(origin, direction), random=False)
    colours = [pixels.rgb + 1 - pixels.opacity[:, None] for pixels in passes]
    errors = {}
    if whole:
        (2**16 * sum((rgb - target).square().mean() for rgb in colours)).backward()
        for network, name in zip(model.networks, ("coarse", "fine")):
            for layer in ("0", "view", "density"):
                true = torch.from_numpy(file[f"grad_{name}_{NAMES[layer]}_kernel"])
                errors[name, layer] = float(
                    (network.weights[layer].grad.cpu() / 2**16 - true).norm() / true.norm()
                )
    return float(-10 * (colours[-1].detach() - expected).square().mean().log10()), errors


def test_fp32(data):
    psnr, errors = compare(data, Backend(torch.device("cpu")), slice(None))
    assert psnr >= 100
    assert max(errors.values()) <= 4e-3, errors


@pytest.mark.parametrize("choice", range(2))
def test_fp16_kernels(data, device, choice):
    # The interpreter takes a quarter of an hour over all 1024 rays.
    rays = slice(None) if device.type == "cuda" else slice(0, None, 64)
    psnr, errors = compare(data, Backend(device, torch.float16, True, Tiling.choices(device)[choice]), rays)
    assert psnr >= 70
    assert max(errors.values(), default=0) <= 6e-2, errors
