"""DIVeR's two recipes, their stages, and the grids that they run on. Every stage ends with a cull."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastnerf.config import Config
from fastnerf.core.space import Space
from fastnerf.models.diver.warp import warped, widening
from fastnerf.models.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class DiverRecipe(Recipe):
    """Defaults are the fast recipe's. Its rates and smoothing were chosen on Lego's validation views."""

    rate: float = 5e-3  # the decoder's
    stop: float = 1e-3
    least_odds: float = 0.1
    candidates: int = 4
    fairness: float = 0.5
    feature_rate: float = 0.1
    by_rows: bool = True  # features train by RMSprop, with one mean square a vertex; otherwise by Adam
    generator_rate: float = 1e-3
    # For the decoder's matrices, with a rate of its own for each other part. Otherwise plain Adam trains
    # everything at `rate`.
    shampoo: bool = True
    # The rate rises over `warm_up` steps in each stage, holds for part of the budget, and falls to `floor`.
    warm_up: int = 20
    hold: float = 0.3
    floor: float = 0.02
    steady: int = 0  # if not zero, the steps after which the rate also falls as 1/√step
    smooth: bool = True  # density is exponential, and a chord's length counts
    sparsity: float = 1e-5  # the penalty's weight
    # It spares negative density. At fast rates, pulling that up makes voxels flicker through the culls.
    rectified: bool = True
    # Every few steps each vertex moves toward its neighbours' mean, by this share times that of the rate. As
    # the implicit MLP does, it ties down the features that few rays constrain. With more training pixels for
    # each vertex than `few_pixels` it would only blur, so it is rarer in proportion.
    smoothing: float = 0.1
    few_pixels: float = 5
    as_bytes: bool = True  # features are rounded to bytes for the file, even if they were not trained for it
    tanh_range: float = 4.0  # of quantised features, which outgrow ±1 at fast rates
    eighth: bool = False  # an extra first stage, since a quarter of a large grid is slow while it is all fog
    visible: float = 0.01  # a cull keeps the voxels that have had more weight than this on some ray
    survey: bool = False  # its evidence is the training rays anew, and not those of recent steps

    # Weights of the penalties on photographs' geometry: on the standard deviation of the disparity at which a
    # ray stops, and on its mean square.
    spread: float = 0.0
    nearness: float = 0.0
    # Noise on view directions, which moves from the first to the last over the `forming` share of the budget.
    first_blur: float = 0.0
    last_blur: float = 0.0
    forming: float = 0.35
    most_vertices: int = 0  # that a cull of the full grid leaves; 0 for any number


def _of_photographs(config: Config, space: Space) -> DiverRecipe:
    """Chosen on Fern, instant-ngp's fox and two walk-arounds.

    Photos get no gains of their own. Exposure drifts with the viewpoint, so the decoder can learn it, and new
    views then match their neighbours.
    """
    # Few photos see any one part of a walk-around's surroundings, so it needs more holding down.
    # Elsewhere a lasting blur would leave a reflection no explanation but a hole in the glossy surface.
    blur = {"first_blur": 1.0, "last_blur": 0.2}
    of_space: dict[str, dict] = {
        "forward": {"smoothing": 0.2, "nearness": 1e-2, "least_depth": 3e-4, "first_blur": 0.3},
        "unbounded": {"smoothing": 0.5, "nearness": 3e-2, "least_depth": 6e-4, **blur},
    }
    return DiverRecipe(
        eighth=(config.grid or 0) > 128,
        spread=2e-2,
        **of_space[space.kind],
        # The distance has no end of faint voxels, and this many make a file of under 100 MB.
        most_vertices=int(2.5e6 * max((config.grid or 0) / WIDEST[space.kind], 1) ** 2),
    )


def recipe(config: Config, space: Space) -> DiverRecipe:
    if config.recipe == "fast":
        of_object = DiverRecipe(rate=7e-3, feature_rate=0.05, steady=1500, eighth=(config.grid or 0) > 256)
        return of_object if space.kind == "bounded" else _of_photographs(config, space)
    return DiverRecipe(
        rate=5e-4,
        stop=0,
        follow_error=False,
        least_odds=0.2,
        candidates=1,
        fairness=0,
        random_background=False,
        depth=0,
        shampoo=False,
        by_rows=False,
        as_bytes=False,
        warm_up=1,
        floor=1,
        rectified=False,
        smooth=False,
        smoothing=0,
        tanh_range=1,
        survey=True,
    )


class Stage(NamedTuple):
    end: float  # share of the budget
    coarseness: int  # voxel size, in the final grid's
    # Noise and a new decoder, a new MLP and decoder, or what the stage before left.
    features: Literal["new", "implicit", "inherited"] = "inherited"


FAST = (Stage(0.05, 4, "new"), Stage(0.15, 2), Stage(0.3, 1), Stage(0.6, 1), Stage(1, 1))
COARSE = Stage(0.1, 4, "new")
WIDEST = {"bounded": 320, "forward": 640, "unbounded": 384}  # a browser's texture must hold every cell


def stages(config: Config, eighth: bool = False) -> tuple[Stage, ...]:
    if config.features == "implicit":
        return COARSE, Stage(1, 1, "implicit")
    if config.recipe == "fast":
        return (Stage(0.02, 8, "new"), Stage(0.06, 4), *FAST[1:]) if eighth else FAST
    if config.features == "explicit":
        return COARSE, Stage(1, 1, "new")
    return COARSE, Stage(0.6, 1, "implicit"), Stage(1, 1)


def stages_of_photographs(config: Config, eighth: bool) -> tuple[Stage, ...]:
    """Every ray crosses fog until the surfaces have formed, so that is left to the coarse grids."""
    if config.recipe != "fast" or has_implicit(config):
        return stages(config)
    coarse = (Stage(0.04, 8, "new"), Stage(0.14, 4)) if eighth else (Stage(0.14, 4, "new"),)
    return *coarse, Stage(0.35, 2), Stage(0.65, 1), Stage(1, 1)


def has_implicit(config: Config) -> bool:
    return any(stage.features == "implicit" for stage in stages(config))


def default_batch(config: Config, gpu: bool) -> int:
    if gpu:
        return 8192 if config.recipe == "paper" else 32768
    if has_implicit(config):
        return 256  # the MLP runs for every vertex that a batch touches
    return 2048 if (config.seconds or math.inf) < 200 else 4096  # a short run needs its steps


def finest_grid(config: Config, image_size: int, space: Space) -> int:
    """The paper's 256 at 800 pixels. A small image still has many views to fill a fine grid from."""
    side = widening(space) * min(256 * (image_size / 800) ** 0.27, 320)
    if _fast_object(config, space):
        side = max(side, 320 * (image_size / 800) ** 0.43)  # finer from 200 pixels on
    if space.kind == "forward":  # the grid is shallow, and wider than one frame
        return _rounded(min(1.6 * side, widening(space) * image_size, WIDEST[space.kind]))
    return _rounded(min(side, image_size, WIDEST[space.kind]))


def affordable_grid(config: Config, space: Space) -> int:
    """What a CPU can fill in 300 s, or with 16 million rays. Half trained, a finer grid would lose."""
    assert config.batch_rays
    share = min((config.seconds or math.inf) / 300, (config.steps or math.inf) * config.batch_rays / 16e6)
    return _rounded((224 if _fast_object(config, space) else 176 * widening(space)) * share ** (1 / 3))


def _fast_object(config: Config, space: Space) -> bool:
    """Few voxels are then left, and a step updates only those that it touches."""
    return config.recipe == "fast" and space.kind == "bounded" and not has_implicit(config)


def _rounded(side: float) -> int:
    return max(8 * round(side / 8), 16)


def voxels_per_length(side: int, space: Space) -> float:
    box = warped(space)
    return side / max(high - low for low, high in zip(box.lower, box.upper))


def grid_shape(side: int, space: Space, coarseness: int) -> list[int]:
    """Voxels are cubes, so the last along an axis may stick out of the box."""
    box, scale = warped(space), voxels_per_length(side, space) / coarseness
    return [math.ceil((high - low) * scale * (1 - 1e-9)) for low, high in zip(box.lower, box.upper)]
