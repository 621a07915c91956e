"""From the decoder's layers, as they are trained, to the one matrix that `decoder_torch` describes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.diver.decoder_torch import CODE


class Layers(NamedTuple):
    """Each layer's weights [out, in], or each one's biases."""

    first: Tensor
    density: Tensor
    feature: Tensor
    view: Tensor  # reads the feature layer's output, then the encoded direction
    colour: Tensor
    second: Tensor | None = None


def pack(weights: Layers, biases: Layers, unit: float) -> Tensor:
    """For features given in `unit`s. The feature layer is linear, and folds into the view layer."""
    width = len(weights.first)
    mix, view = weights.view.split([width, CODE], dim=1)
    rows = [
        unit * weights.first.T,
        view.T,
        F.pad((mix @ biases.feature + biases.view)[None], (0, 0, 0, 31 - CODE)),
        weights.colour,
        weights.density,
        biases.first[None],
        torch.zeros_like(weights.density) if biases.second is None else biases.second[None],
        F.pad(torch.cat([biases.colour, biases.density]), (0, width - 4))[None],
        (mix @ weights.feature).T,
    ]
    return torch.cat(rows if weights.second is None else [*rows, weights.second.T])
