"""The two ends of a frame: from a pinhole camera to rays, and from pixels to bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pinhole_rays(
    basis: Tensor,  # [4, 3] float64: the origin, the first pixel's direction, and its steps across and down
    width: int,
    pixels: range,  # consecutive, counted row by row
) -> tuple[Tensor, Tensor, Tensor]:  # [R, 3] float32 each
    """Origins, directions and unit directions."""
    origin, first, across, down = basis
    pixel = torch.arange(pixels.start, pixels.stop, device=basis.device)[:, None]
    directions = first + pixel % width * across + pixel // width * down
    return (
        origin.float().repeat(len(pixels), 1),
        directions.float(),
        F.normalize(directions, eps=1e-30).float(),
    )


def paint_(
    picture: Tensor,  # [R, 3] uint8, contiguous
    rgb: Tensor,  # [R, 3]
    opacity: Tensor,  # [R]
    background: Tensor,  # [3]
) -> None:
    """Write the pixels over the background, rounded to 8 bits. A NaN is black."""
    picture.copy_((rgb + (1 - opacity[:, None]) * background).nan_to_num_().clamp_(0, 1).mul_(255).round_())
