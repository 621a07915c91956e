"""Transmittance compositing (NeRF, eq. 3)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ray_weights(
    tau: Tensor,  # [R, S] optical depth; zero past a ray's last sample
    stop: float = 0.0,  # a sample reached by this share of the light or less has no weight
) -> Tensor:  # [R, S]
    """Probability that each ray stops in each interval."""
    transmittance = torch.exp(-F.pad(tau, (1, 0))[:, :-1].cumsum(dim=1))
    return torch.where(transmittance > stop, transmittance * -torch.expm1(-tau), 0)
