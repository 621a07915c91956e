"""DIVeR's two networks: the decoder, and the MLP that generates features in the implicit stage."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastnerf_kernels.diver.decoder_torch import CODE, FEATURES, NARROW, STEEPNESS, raw_density, trunk
from fastnerf_kernels.diver.pack_torch import Layers, pack


class Decoder(nn.Module):
    """The paper's layers, 32 or 64 wide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, width)
        self.second = nn.Linear(width, width) if width == NARROW else None
        self.density = nn.Linear(width, 1)
        self.feature = nn.Linear(width, width)
        self.view = nn.Linear(width + CODE, width)
        self.colour = nn.Linear(width, 3)

    @torch.no_grad()
    def start_at(self, raw_tau: float, features: Tensor) -> None:  # [N, FEATURES]
        """Give these features a mean raw density. A ReLU that starts negative everywhere never learns."""
        packed = self.packed()
        self.density.bias.add_(raw_tau - raw_density(trunk(features, packed), packed).mean())

    @torch.no_grad()
    def thin(self, factor: float, smooth: bool) -> None:
        """Divide each hit's optical depth, for when a ray makes so many times more hits.

        A smooth density also loses its faintest haze.
        """
        if smooth:
            self.density.bias.sub_(math.log(factor) / STEEPNESS)
        else:
            self.density.weight.div_(factor)
            self.density.bias.div_(factor)

    def layers(self) -> tuple[Layers, Layers]:
        """Weights, and biases."""
        found = [layer for name in Layers._fields if (layer := getattr(self, name))]
        return Layers(*(x.weight for x in found)), Layers(*(x.bias for x in found))

    def packed(self, unit: float = 1.0) -> Tensor:
        return pack(*self.layers(), unit)


class Generator(nn.Module):
    """Features as a function of position, which makes neighbours' alike."""

    OCTAVES, WIDTH, DEPTH, SKIP = 10, 512, 8, 4
    CHUNK = 1 << 17  # vertices whose activations are held at once; the backward pass recomputes them

    def __init__(self) -> None:
        super().__init__()
        code = 3 + 6 * self.OCTAVES
        inputs = [code] + [self.WIDTH + code * (index == self.SKIP) for index in range(1, self.DEPTH)]
        self.layers = nn.ModuleList(nn.Linear(size, self.WIDTH) for size in inputs)
        self.output = nn.Linear(self.WIDTH, FEATURES)

    def forward(self, points: Tensor, dtype: torch.dtype) -> Tensor:  # [P, 3] in ±1 -> [P, FEATURES]
        if len(points) <= self.CHUNK:
            return self._chunk(points, dtype)
        return torch.cat(
            [
                checkpoint(self._chunk, chunk, dtype, use_reentrant=False, preserve_rng_state=False)
                for chunk in points.split(self.CHUNK)
            ]
        )

    def _chunk(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        octaves = math.pi * torch.arange(self.OCTAVES, device=points.device).exp2()
        angles = (points[:, None] * octaves[:, None]).flatten(1)
        hidden = code = torch.cat([points, angles.sin(), angles.cos()], dim=1).to(dtype)
        for index, layer in enumerate([*self.layers, self.output]):
            hidden = torch.cat([hidden, code], dim=1) if index == self.SKIP else hidden
            hidden = F.linear(hidden, layer.weight.to(dtype), layer.bias.to(dtype))
            hidden = hidden if layer is self.output else hidden.relu_()
        return hidden.float()
