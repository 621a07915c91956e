"""Image scores, as NeRF's published protocol computes them.

Images are [H, W, 3] uint8. A mask is [H, W] bool, and a pixel where it is False has no effect on a score.
"""

import contextlib
import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.errors import UserError, require

MAX_PSNR = 100.0  # stands for the infinity of equal images, which neither a mean nor JSON can hold
WINDOW, SIGMA = 11, 1.5  # SSIM's Gaussian, in pixels
VGG_STRIDE = 16  # a smaller image vanishes in VGG's four poolings


def to_bytes(image: Tensor) -> Tensor:
    """Values in [0, 1], rounded to 8 bits."""
    return image.nan_to_num().clamp_(0, 1).mul_(255).round_().to(torch.uint8)


def psnr(render: Tensor, truth: Tensor, mask: Tensor | None = None) -> float:
    """Peak signal-to-noise ratio in dB, at most MAX_PSNR."""
    error = _unit(render) - _unit(truth)
    mse = float((error if mask is None else error[mask]).square().mean())
    return -10 * math.log10(max(mse, 10 ** (-MAX_PSNR / 10)))


def ssim(render: Tensor, truth: Tensor, mask: Tensor | None = None) -> float | None:
    """Structural similarity (Wang et al. 2004) over the windows wholly in the image and mask, if any."""
    if min(truth.shape[:2]) < WINDOW:
        return None
    similarity = torch.zeros(())
    for x, y in zip(_unit(render).unbind(2), _unit(truth).unbind(2)):
        mean_x, mean_y = _blur(x), _blur(y)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        structure = (2 * (_blur(x * y) - product) + 0.03**2) / (_blur(x**2 + y**2) - squares + 0.03**2)
        similarity = similarity + luminance * structure / 3
    if mask is not None:
        similarity = similarity[_blur((~mask).double()) == 0]
    return float(similarity.mean()) if similarity.numel() else None


class Lpips:
    """Perceptual distance (Zhang et al. 2018) on VGG, whose weights torchvision downloads on first use."""

    def __init__(self, device: torch.device) -> None:
        module = require("torchmetrics.image.lpip", "lpips")
        try:
            with contextlib.redirect_stdout(sys.stderr):  # the download announces itself among the results
                self.network = module.LearnedPerceptualImagePatchSimilarity(net_type="vgg").to(device)
        except Exception as error:  # torchvision is absent or does not match torch, or the download failed
            raise UserError(
                f"VGG could not be loaded ({error}). It needs pip install '.[lpips]' and, once, the internet."
            ) from error
        self.device = device

    @torch.no_grad()
    def __call__(self, render: Tensor, truth: Tensor, mask: Tensor | None = None) -> float | None:
        if min(truth.shape[:2]) < VGG_STRIDE:
            return None
        pair = torch.stack([render, truth]).to(self.device) / 127.5 - 1  # the network takes [-1, 1]
        if mask is not None:
            pair *= mask.to(self.device)[..., None]
        return float(self.network(*pair.permute(0, 3, 1, 2).split(1)))


def _unit(image: Tensor) -> Tensor:
    if image.dtype != torch.uint8 or image.shape[2:] != (3,):
        raise ValueError(f"Scores take [H, W, 3] uint8 images, not {list(image.shape)} {image.dtype}")
    return image.double() / 255


def _blur(image: Tensor) -> Tensor:  # [H, W] -> [H - 10, W - 10]
    taps = F.softmax(-((torch.arange(WINDOW) - WINDOW // 2).double() ** 2) / (2 * SIGMA**2), dim=0).tolist()
    for dim in (0, 1):
        length = image.shape[dim] - WINDOW + 1
        blurred = image.narrow(dim, 0, length) * taps[0]
        for offset in range(1, WINDOW):
            blurred.add_(image.narrow(dim, offset, length), alpha=taps[offset])
        image = blurred
    return image
