"""Comparing the kernels with their definitions on one small batch, before a run relies on them.

Triton and ptxas have had wrong-code faults on particular versions and GPUs.
"""

import copy
import logging
from dataclasses import replace

import torch
from torch import Tensor

from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays
from fastnerf.models.base import Model
from fastnerf.training.optim import FP16_SCALE

log = logging.getLogger(__name__)
RAYS = 256
TOLERANCE = (
    0.2  # relative; fp16 costs a trained network's gradient up to 0.06, and a miscompiled kernel about 1
)


def check_kernels(model: Model, rays: Rays) -> None:
    """Move the model to PyTorch, saying why, if its kernels fail to build or disagree. Also compiles them."""
    rays = Rays(*(x[:RAYS] for x in rays))
    expected = _outputs(model, Backend(model.backend.device), rays)
    try:
        found = _outputs(model, model.backend, rays)
        error = max(
            float(((a - b).norm() / b.norm().clamp(min=1e-12)).nan_to_num(1)) for a, b in zip(found, expected)
        )
        problem = f"they differ from their definitions by {error:.0%}" if error > TOLERANCE else None
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler and launcher raise many kinds
        problem = f"{type(failure).__name__}: {failure}".splitlines()[0]
    if problem:
        log.warning("Using PyTorch instead of the Triton kernels: %s", problem)
        model.backend = replace(model.backend, fused=False)


def _outputs(model: Model, backend: Backend, rays: Rays) -> tuple[Tensor, Tensor]:
    """Pixels, and the gradient of a loss on them, from a copy: a training pass may update statistics."""
    model = copy.deepcopy(model, memo={id(model.training_rays): model.training_rays})
    model.backend = backend
    model.eval()  # no noise, whose shape may differ between the backends
    torch.manual_seed(0)
    passes = [model.render(rays), *model.predict(rays, torch.full_like(rays.origins[:, 0], 0.5)).passes]
    pixels = torch.cat([torch.cat([x.rgb, x.opacity[:, None]], dim=1) for x in passes])
    parameters = [parameter for group in model.groups() for parameter in group.parameters]
    loss = (pixels + 1).square().mean() * (FP16_SCALE / 16)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return pixels.detach(), torch.cat([gradient.flatten() for gradient in gradients])
