"""DIVeR's decoder, W wide, with its linear head folded into the colour layer.

All weights travel as one matrix of W columns, whose rows start at the offsets below. The 32-wide decoder has
a second trunk layer and the 64-wide one has none.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

FEATURES = 32
NARROW = 32
OCTAVES = 4
CODE = 3 + 6 * OCTAVES  # values that encode a view direction
STEEPNESS, HAZE, SOLID = 2.0, 0.03, 4.0  # see `optical_depth`

FIRST = 0  # [FEATURES, W]
VIEW = 32  # [32, W]: CODE rows, the colour layer's bias, then zeros
HEADS = 64  # [4, W]: red, green and blue from the colour layer, density from the trunk
FIRST_BIAS = 68
SECOND_BIAS = 69
HEAD_BIAS = 70  # four values, then zeros
MIX = 71  # [W, W] from the trunk to the colour layer; then, if narrow, the second layer [W, W]
SHAPES = ((MIX + 2 * NARROW, NARROW), (MIX + 64, 64))


def encode_views(views: Tensor) -> Tensor:  # [R, 3] -> [R, 32]
    """The direction, its sines and cosines octave by octave, a one for the bias, and zeros."""
    angles = views[:, None] * (math.pi * 2.0 ** torch.arange(OCTAVES, device=views.device))[:, None]
    waves = torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)
    return F.pad(torch.cat([views, waves, torch.ones_like(views[:, :1])], dim=1), (0, 31 - CODE))


def fold_features(features: Tensor, decoder: Tensor) -> Tensor:  # [P, FEATURES] each way
    """Features for rendering. Averaging is linear, so a narrow first layer can be applied beforehand."""
    return features @ decoder[FIRST:VIEW] if decoder.shape[1] == NARROW else features


def trunk(mean: Tensor, decoder: Tensor, folded: bool = False) -> Tensor:  # [H, FEATURES] -> [H, W]
    narrow = decoder.shape[1] == NARROW
    if narrow and folded:
        hidden = (mean + decoder[FIRST_BIAS]).relu_()
    else:
        hidden = torch.addmm(decoder[FIRST_BIAS], mean, decoder[FIRST:VIEW]).relu_()
    return torch.addmm(decoder[SECOND_BIAS], hidden, decoder[MIX + NARROW :]).relu_() if narrow else hidden


def raw_density(hidden: Tensor, decoder: Tensor) -> Tensor:  # [H, W] -> [H]
    """What `optical_depth` takes."""
    return torch.addmm(decoder[HEAD_BIAS, 3], hidden, decoder[HEADS + 3, :, None]).squeeze(1)


def optical_depth(raw_tau: Tensor, length: Tensor | float, smooth: bool) -> Tensor:  # [H] each
    """Of chords so many voxels long. The paper's ignores their length.

    A smooth density grows exponentially from zero, so that a step changes haze a little and a surface a lot.
    """
    if not smooth:
        return raw_tau.relu()
    return (STEEPNESS * raw_tau.relu().clamp(max=SOLID)).expm1() * (HAZE * length)


def raw_colour(hidden: Tensor, decoder: Tensor, views: Tensor, ray: Tensor) -> Tensor:  # [H, 3]
    """Colour before its sigmoid. The direction's term is computed once a ray."""
    shift = encode_views(views).to(decoder.dtype) @ decoder[VIEW:HEADS]
    mixed = shift.index_select(0, ray).addmm_(hidden, decoder[MIX : MIX + decoder.shape[1]]).relu_()
    return torch.addmm(decoder[HEAD_BIAS, :3], mixed, decoder[HEADS : HEADS + 3].T)
