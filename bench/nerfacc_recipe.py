"""nerfacc's settings on our PyTorch path in mixed precision. It has none of nerfacc's code or kernels."""

from dataclasses import replace

import torch

from fastnerf.models.base import Group, Pixels, Prediction
from fastnerf.models.nerf import FastNerf
from fastnerf.models.nerf.network import Network
from fastnerf.models.nerf.occupancy import Occupancy
from fastnerf_kernels.nerf import occupancy_torch, render_torch

STEP, SAMPLES = 5e-3, 2**16


class NerfaccRecipe(FastNerf):
    """Its smooth-L1 loss is half our squared error for colours in [0, 1], which Adam does not notice."""

    size = None  # of the next batch, which follows the samples used

    @classmethod
    def resolve(cls, config, space):
        return replace(super().resolve(config, space), follow_error=False, random_background=False)

    def __init__(self, config, space, backend):
        super().__init__(config, space, backend)
        self.network = Network(config, space, smooth=False, density_bias=0.1)
        self.occupancy = Occupancy(space, replace(self.recipe, grid=128 if backend.gpu else 16), backend)
        self.options = render_torch.Options(backend.dtype, stop=1e-4)
        self.occupancy.step.fill_(STEP)
        self.occupancy.grid.zero_()
        self.occupancy.occupied = self.occupancy.grid == 0  # its cells have no parts

    def predict(self, rays, jitter):
        result = self._render(self.occupancy.march(rays, jitter))
        used = max(int((result.weights > 0).sum()), 1)
        self.size = min(max(len(jitter) * SAMPLES // used, 1), 65536)
        return Prediction([Pixels(*result[:3])])

    def attach(self, batches):
        def of_step(step, reseed):
            reseed(step)
            batches.size = self.size or batches.size
            return batches.draw()

        batches.of_step = of_step

    def groups(self):
        return [Group(list(self.parameters()), 5e-4)]

    def rate(self, step, progress):
        return 0.33 ** sum(progress >= mark for mark in (1 / 2, 3 / 4, 5 / 6, 9 / 10))

    @torch.no_grad()
    def maintain(self, step, progress, training):
        if step % 16 == 0:
            grid, occupied = self.occupancy.grid, self.occupancy.occupied
            chosen = (torch.rand_like(grid) < (1 if step < 256 else 0.25)) | occupied
            cells = chosen.flatten().nonzero()[:, 0]
            jitter, field = torch.rand(len(cells), 3, device=grid.device), self.network.field()
            occupancy_torch.refresh_(grid, cells, jitter, field, self.occupancy.box, STEP, 0.95, self.options)
            torch.gt(grid, grid.mean().clamp(max=0.01), out=occupied)
        return False
