"""What keeps a grid's geometry sound where photographs leave it open: it could paint each view on fog."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastnerf.core.space import Rays
from fastnerf.models.diver.grid import Grid
from fastnerf.models.diver.recipes import DiverRecipe
from fastnerf_kernels.diver.voxels_torch import Sums

THIN = 0.01  # a spread of disparities, about a voxel's, below which the penalty levels off


class Priors(nn.Module):
    """What changes from step to step lives in a tensor, for the CUDA graph."""

    strengths: Tensor  # of `spread`, `nearness` and the blur

    def __init__(self, recipe: DiverRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.penalises = bool(recipe.spread or recipe.nearness)
        self.blurs = bool(recipe.first_blur or recipe.last_blur)
        self.register_buffer("strengths", torch.zeros(3), persistent=False)

    def maintain(self, progress: float) -> None:
        """The spread counts only as surfaces form, or it would pull them onto the cameras."""
        if self.penalises or self.blurs:
            recipe, formed = self.recipe, min(progress / max(self.recipe.forming, 1e-9), 1)
            self.strengths[0].fill_(recipe.spread * formed)
            self.strengths[1].fill_(recipe.nearness * (1 - 0.8 * formed))
            self.strengths[2].fill_(recipe.first_blur + formed * (recipe.last_blur - recipe.first_blur))

    def blurred(self, rays: Rays) -> Rays:
        """Colour that follows the direction closely can paint a wall at any depth."""
        if not self.blurs:
            return rays
        views = rays.views.addcmul(self.strengths[2], torch.randn_like(rays.views))
        return rays._replace(views=F.normalize(views, dim=1))

    def penalty(self, sums: Sums) -> Tensor:
        sparsity = self.recipe.sparsity * sums.sparsity
        if not self.penalises:
            return sparsity
        first, second = sums.moments.unbind(dim=1)
        spread = (second * sums.opacity - first.square()).clamp(min=0).add(THIN**2).sqrt()
        return sparsity + (self.strengths[:2] * torch.stack([spread, second], dim=1)).sum() / len(spread)


def least_peak(grid: Grid, peaks: Tensor, vertices: int) -> float:  # peaks: [V]
    """The voxels with a higher peak than this have at most so many vertices."""
    if len(grid.vertices) <= vertices:
        return 0
    highest = peaks.new_zeros(len(grid.vertices))
    highest.scatter_reduce_(0, grid.voxels.corners.flatten().long(), peaks.repeat_interleave(8), "amax")
    return float(highest.kthvalue(len(highest) - vertices).values)
