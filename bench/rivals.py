"""What the NeRF kernels race: the same models and trainer, with PyTorch over every sample."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from fastnerf.core.backend import Backend
from fastnerf_kernels.nerf import render_torch


def eager(field, samples, options):
    previous, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        return render_torch.definition(field, samples)
    finally:
        torch.backends.mkldnn.enabled = previous


def mixed(field, samples, options):
    """Autocast's precisions, and the folded feature layer."""
    return render_torch.definition(field.cast(options.dtype), samples)


@cache
def compiled():
    return torch.compile(mixed, dynamic=False)


@dataclass(frozen=True)
class Rival(Backend):
    """`fused` here only asks the trainer for a CUDA graph."""

    render: object = eager

    def op(self, definition):
        return self.render if definition is render_torch.render else definition


def contender(name, best):
    """A backend on the device of `best`. On a CPU the best PyTorch is eager, on fused oneDNN layers."""
    match name:
        case "ours":
            return best
        case "ours_fp32":
            return replace(best, dtype=torch.float32, fused=False)
        case "eager_fp32":
            return Rival(best.device)
        case "best_pytorch":
            return Rival(best.device, best.dtype, best.gpu, render=compiled() if best.gpu else mixed)
