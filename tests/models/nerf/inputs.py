"""Networks and samples for the kernels' tests."""

import copy

import torch
import torch.nn.functional as F

from fastnerf.config import Config
from fastnerf.core.space import Space
from fastnerf.models.nerf.network import Network
from fastnerf_kernels.nerf.field_torch import Octaves
from fastnerf_kernels.nerf.render_torch import Samples


def network(device, smooth=False, kind="bounded", density_bias=1.0, **settings):
    """Weights large enough that every layer shows in the pixels, and biases that are not zero."""
    octaves = Octaves(2.0, 0.78125) if smooth else Octaves()
    made = Network(Config(**settings), Space(kind), smooth, density_bias, octaves)
    for weight, bias in made.layers().values():
        weight.data *= 1.4
        bias.data += 0.1 * torch.randn_like(bias)
    return made.to(device)


def samples(device, rays, length, noise=False, ragged=True):
    origins, directions = torch.randn(rays, 3), torch.randn(rays, 3) / 2
    t, delta = torch.rand(rays, length).sort(dim=1).values * 2, torch.rand(rays, length) * 2 / length
    count = (
        torch.randint(length + 1, (rays,), dtype=torch.int32) if ragged else torch.full((rays,), length).int()
    )
    count[0] = length
    count[1:2] = 0
    unused = torch.arange(length) >= count[:, None]
    t[unused] = delta[unused] = torch.nan  # must never be read
    views = F.normalize(torch.randn(rays, 3), dim=1)
    made = origins, directions, views, t, delta, count, torch.randn(rays, length) if noise else None
    return Samples(*(x if x is None else x.to(device) for x in made))


def double(net, batch):
    cast = (x.double() if x is not None and x.is_floating_point() else x for x in batch)
    return copy.deepcopy(net).double(), Samples(*cast)
