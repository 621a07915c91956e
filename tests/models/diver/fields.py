"""Small random fields and rays for the tests."""

import torch
import torch.nn.functional as F

from fastnerf.models.diver.grid import Grid
from fastnerf.models.diver.networks import Decoder


def grid_of(occupied, lower=(0.0, 0.0, 0.0), scale=1.0):
    return Grid(occupied.nonzero(), torch.tensor([*lower, scale], device=occupied.device))


def random_field(width, device, shape=(7, 5, 6), density=0.8, lower=(-1.0, -0.7, -0.9), scale=3.3):
    """Voxels, features and a packed decoder whose hits range from empty to nearly opaque."""
    grid = grid_of((torch.rand(shape) < 0.4).to(device), lower, scale)
    decoder = Decoder(width)
    with torch.no_grad():
        for parameter in decoder.parameters():
            parameter *= 2
        decoder.density.weight *= 2
        decoder.density.bias.zero_()
        features = torch.randn(len(grid.vertices), 32)
        hidden = decoder.first(features / 2).relu()
        hidden = decoder.second(hidden).relu() if decoder.second else hidden
        decoder.density.bias += density - decoder.density(hidden).mean()
        return grid.voxels, features.to(device), decoder.packed().to(device)


def contracted_field(width, device, density=0.8):
    """It fills contracted space, and the regions meet at its voxels' faces."""
    return random_field(width, device, (6, 6, 6), density, (-1.5, -1.5, -1.5), 2.0)


def random_rays(count, device):
    """Mostly toward the middle from outside; some start inside and some point away."""
    origins = 3 * F.normalize(torch.randn(count, 3), dim=1)
    origins[1::7] *= 0.1
    directions = (0.4 * torch.randn(count, 3) - origins) / 2
    directions[2::9] *= -1
    return [x.to(device) for x in (origins, directions, F.normalize(directions, dim=1))]
