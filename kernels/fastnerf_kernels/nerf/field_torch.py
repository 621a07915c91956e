"""NeRF's field: the frequency encoding and the MLP."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.nerf.dense_torch import dense_relu, pad_rows

WIDTH, DEPTH, SKIP, VIEW_WIDTH = 256, 8, 5, 128
HEAD, VIEW, COLOUR, FEATURE = 8, 9, 10, 11
MAX_EXPONENT = 15.0  # of a smooth density: opaque over any step, and far from overflow


class Octaves(NamedTuple):
    """The kth frequency of an encoding is 2 ** (first + k * step). The defaults are the paper's."""

    first: float = 0.0
    step: float = 1.0


OCTAVES = Octaves()


class Field(NamedTuple):
    """Layers 0 to 7 are the trunk; SKIP takes [encoding, h]. Then HEAD gives density, VIEW takes
    [feature, encoded direction], and COLOUR ends. Without view dependence HEAD is the last, and gives colour
    and density."""

    weights: tuple[Tensor, ...]  # [in, out]
    biases: tuple[Tensor, ...]  # [out]
    smooth: bool = False  # density is exp(raw_sigma), not ReLU
    radius: float = 0.0  # points beyond this cube are contracted; 0 for none
    octaves: Octaves = OCTAVES  # of the positions' encoding

    @property
    def position_inputs(self) -> int:
        return len(self.weights[0])

    @property
    def direction_inputs(self) -> int:
        return len(self.weights[VIEW]) - WIDTH if len(self.weights) > VIEW else 0

    def folded(self) -> "Field":
        """The FEATURE layer has no activation, so it folds into VIEW, which saves 11% of the work."""
        if len(self.weights) <= FEATURE:
            return self
        weights, biases = list(self.weights), list(self.biases)
        of_feature, of_direction = weights[VIEW].split([WIDTH, self.direction_inputs])
        weights[VIEW] = torch.cat([weights.pop() @ of_feature, of_direction])
        biases[VIEW] = biases[VIEW] + biases.pop() @ of_feature
        return self._replace(weights=tuple(weights), biases=tuple(biases))

    def cast(self, dtype: torch.dtype) -> "Field":
        """Folded, with the wide layers in `dtype`; the outputs keep their precision."""
        weights, biases = (
            tuple(x if layer in (HEAD, COLOUR) else x.to(dtype) for layer, x in enumerate(tensors))
            for tensors in self.folded()[:2]
        )
        return self._replace(weights=weights, biases=biases)

    def with_bands(self, bands: Tensor) -> "Field":  # [L]
        """As if each frequency of the positions' encoding were multiplied by its band."""
        gains, weights = F.pad(bands.repeat_interleave(6), (3, WIDTH), value=1)[:, None], list(self.weights)
        weights[0], weights[SKIP] = gains[:-WIDTH] * weights[0], gains * weights[SKIP]
        return self._replace(weights=tuple(weights))

    def density_only(self) -> "Field":
        return self._replace(weights=self.weights[:VIEW], biases=self.biases[:VIEW])

    def detach(self) -> "Field":
        return self._replace(
            weights=tuple(map(Tensor.detach, self.weights)), biases=tuple(map(Tensor.detach, self.biases))
        )


@cache
@torch.inference_mode(False)  # a later caller may want gradients
def _frequencies(count: int, octaves: Octaves, device: torch.device) -> Tensor:
    return 2.0 ** (octaves.first + octaves.step * torch.arange(count, device=device))


def encode(x: Tensor, inputs: int, octaves: Octaves = OCTAVES) -> Tensor:  # [N, 3] -> [N, inputs = 3 + 6 L]
    """[x, sin x, cos x, sin 2x, cos 2x, ...] (NeRF, eq. 4, without π as in the release)."""
    axes = x.T.contiguous()  # so that every operation runs along the samples
    angle = axes * _frequencies(inputs // 6, octaves, x.device)[:, None, None]
    return torch.cat([axes, torch.stack([angle.sin(), angle.cos()], dim=1).flatten(0, 2)]).T


def contract(points: Tensor, radius: float) -> Tensor:  # [..., 3]
    """Squeeze all that lies outside the cube ±radius into ±2 radius (Mip-NeRF 360, eq. 10, by max norm)."""
    if not radius:
        return points
    inverse = radius / points.abs().amax(dim=-1, keepdim=True).clamp(min=radius)
    return points * ((2 - inverse) * inverse)


def trunk(field: Field, points: Tensor) -> Tensor:  # [N, 3], already contracted -> [N, WIDTH]
    h = encoded = encode(points, field.position_inputs, field.octaves).to(field.weights[0].dtype).contiguous()
    for layer in range(DEPTH):
        x = torch.cat([encoded, h], dim=1) if layer == SKIP else h
        h = dense_relu(x, field.weights[layer], field.biases[layer])
    return h


def _output(field: Field, layer: int, h: Tensor) -> Tensor:
    return torch.addmm(field.biases[layer], h.to(field.weights[layer].dtype), field.weights[layer])


def raw_outputs(field: Field, points: Tensor, views: Tensor) -> Tensor:  # [N, 3] each -> [N, 4]
    """Colour and density before their activations."""
    field = field.folded()
    h = trunk(field, contract(pad_rows(points), field.radius))
    raw = _output(field, HEAD, h)
    if field.direction_inputs:
        x = torch.cat([h, encode(pad_rows(views), field.direction_inputs).to(h.dtype)], dim=1)
        raw = torch.cat(
            [_output(field, COLOUR, dense_relu(x, field.weights[VIEW], field.biases[VIEW])), raw], 1
        )
    return raw[: len(points)]


def activate(field: Field, raw_sigma: Tensor) -> Tensor:
    return raw_sigma.clamp(max=MAX_EXPONENT).exp() if field.smooth else F.relu(raw_sigma)


@torch.no_grad()
def density(field: Field, points: Tensor, dtype: torch.dtype) -> Tensor:  # [N, 3], already contracted -> [N]
    """Density alone, without gradients."""
    field = field.density_only().cast(dtype)
    chunks = points.split(chunk_samples(points.device))
    raw = [_output(field, HEAD, trunk(field, pad_rows(chunk)))[: len(chunk), -1] for chunk in chunks]
    return activate(field, torch.cat(raw))


def chunk_samples(device: torch.device) -> int:
    """Samples to evaluate at once: on a CPU, few enough that activations stay in the cache."""
    return 2048 if device.type == "cpu" else 131072
