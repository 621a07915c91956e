"""The validation curve: PSNR on a fixed sample of held-out pixels."""

from functools import cached_property

import torch
from torch import Tensor

from fastnerf.core.cameras import evenly_spaced
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene

VIEWS = 4
BATCHES = 8  # of rays, so that a score costs about three steps on any device and in any recipe


class Validation:
    """Of the `val` split, or else of `test`."""

    def __init__(self, scene: Scene, batch_rays: int) -> None:
        self.splits = [scene.splits[name] for name in ("val", "test") if name in scene.splits]
        self.count = BATCHES * batch_rays // VIEWS

    def psnr(self, run: Run) -> float | None:
        if not self.sample:
            return None
        origins, directions, truth = self.sample
        truth = truth[:, :3] + (1 - truth[:, 3:]) * torch.tensor(run.space.background)
        error = (run.render_rays(origins, directions).rgb - truth).square().mean()
        return float(-10 * error.clamp(min=1e-10).log10())

    @cached_property
    def sample(self) -> list[Tensor]:
        """Origins, directions and premultiplied colours; nothing if no pixel is held out."""
        generator, parts = torch.Generator().manual_seed(0), []
        for split in self.splits:
            pictured = [index for index in range(len(split)) if split.has_image(index)]
            for index in (pictured[i] for i in evenly_spaced(len(pictured), VIEWS)):
                image, mask = split.image(index), split.mask(index)
                usable = (torch.ones(image.shape[:2], dtype=torch.bool) if mask is None else mask).nonzero()
                if len(usable):
                    chosen = usable[torch.randint(len(usable), (self.count,), generator=generator)]
                    rays = split.cameras.rays(torch.tensor([index]), chosen.flip(1) + 0.5)
                    parts.append((*rays, image[chosen[:, 0], chosen[:, 1]]))
            if parts:
                break
        return [torch.cat(column) for column in zip(*parts)]
