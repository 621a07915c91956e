"""NeRF's two recipes. The fast one's values were chosen on Lego's validation views."""

import math
from dataclasses import dataclass

from fastnerf.config import Config
from fastnerf.core.space import Space
from fastnerf.models.recipe import Recipe, exposure_rate


@dataclass(frozen=True, kw_only=True)
class NerfRecipe(Recipe):
    cutoff: float  # of the mean sample's gradient, below which one is dropped or raised by lot
    first_density: float  # everywhere
    density_noise: float  # the paper adds it to raw density in forward-facing photographs


@dataclass(frozen=True, kw_only=True)
class FastRecipe(NerfRecipe):
    # The rate rises over `warm_up` steps and holds until `steady`. Then it falls as 1 / √step, which keeps a
    # long run's weights in fp16's range, and also to zero over the last `fall` of the budget.
    warm_up: int = 20
    steady: int = 1000
    fall: float = 0.95
    # More rays are worth more than finer steps at first, and less as the picture sharpens. So samples a ray
    # stay at `first_samples` for `first_rays`, and then grow as rays ** `growth`.
    first_samples: float = 8
    first_rays: float = 2e6
    growth: float = 0.4
    most_samples: int = 64

    # The `Octaves` of the positions' encoding. A new network's weights on each frequency are `fade` times
    # those on the one before, so that it starts smooth.
    first_octave: float = 0.0
    octave_step: float = 1.0
    fade: float = 1.0

    grid: int = 64  # cells along each side
    split: int = 2  # parts along each side of a cell; training rays carve away the empty ones
    threshold: float = 0.02  # optical depth across a cell, below which it is empty
    decay: float = 0.6  # of a cell's value at each probe; an opaque cell outlasts seven probes that miss
    culled: float = 1.0  # share of each side, about the middle, in which unseen cells are dropped at the end

    # Weights of the penalties on photographs' geometry, and of the blur on view directions.
    distortion: float = 0.0
    nearness: float = 0.0
    view_blur: float = 0.0

    def __post_init__(self) -> None:
        if not 4 <= self.grid <= 512:
            raise ValueError(f"the recipe's grid must be from 4 to 512, not {self.grid}")
        if self.split not in (2, 4, 8) or self.grid * self.split > 1024:
            raise ValueError(f"the recipe's split must be 2, 4 or 8, for up to 1024 parts, not {self.split}")
        if not self.first_density:
            raise ValueError("the recipe's first_density must be positive")

    def samples(self, rays: int) -> float:
        """A ray's budget, once this many have been trained on."""
        return min(
            self.first_samples * max(rays / max(self.first_rays, 1), 1) ** self.growth, self.most_samples
        )


def cpu_batch(config: Config) -> int:
    """A short run needs its steps. A longer one spends less on the optimiser with fewer, larger ones."""
    return 512 << sum((config.seconds or 0) >= seconds for seconds in (100, 400, 1600))


def paper(space: Space) -> NerfRecipe:
    # `stop` and `cutoff` drop only what fp32 would mostly round away: Lego's gradients match nerf-pytorch's.
    return NerfRecipe(
        rate=5e-4,
        stop=1e-7,
        cutoff=3e-6,
        follow_error=False,
        random_background=False,
        depth=0,
        exposure_rate=exposure_rate(space),
        first_density=0.5,
        density_noise=float(space.kind == "forward"),
    )


def fast(config: Config, space: Space) -> FastRecipe:
    # An object needs no waves longer than its box; without them, a room's walls form too near.
    # The distance behind photographs is never culled: a guess there looks better than a hole.
    of_space: dict[str, dict] = {
        "bounded": {"first_octave": 2.0, "octave_step": 0.78125, "fade": 0.8},
        "forward": {"culled": 0.0, "distortion": 3e-3},
        "unbounded": {"culled": 0.75, "distortion": 3e-3, "nearness": 3e-3, "view_blur": 2.0},
    }
    return FastRecipe(
        rate=5e-3,
        least_odds=0.1,
        candidates=4,
        fairness=0.5,
        stop=5e-3,
        cutoff=0.7,
        exposure_rate=exposure_rate(space),
        first_density=1 / math.e,
        density_noise=0.0,
        split=4 if (config.batch_rays or 0) >= 2048 else 2,  # few rays would not reach every part
        **of_space[space.kind],
    )
