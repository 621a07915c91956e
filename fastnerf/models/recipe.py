"""A recipe: the numbers that steer training, as one frozen value.

It follows from the settings and the space, never from the device. It is resolved when a run starts and saved
in run.json, so a run resumes by the recipe that it began with.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from fastnerf.core.fields import converted
from fastnerf.core.space import Space

EXPOSURE_RATE = 1e-2  # at a tenth of this, view dependence takes up the drift first


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the trainer needs. Each model adds its own."""

    rate: float  # the network's, at the schedule's peak
    stop: float  # transmittance at which a ray ends
    follow_error: bool = True  # draw more rays where the picture is worse
    least_odds: float = 0.2  # that every tile gets besides its RMS error, as a share of the mean
    candidates: int = 1  # pixels of a tile, from which one is drawn by its contrast
    fairness: float = 0.0  # a ray's weight is its tile's odds to minus this power; 1 would undo them
    # Behind images with alpha and photographed surroundings, so that only empty space explains a clear
    # pixel, and only an opaque surface any other.
    random_background: bool = True
    exposure_rate: float = 0.0  # of each photo's own gain, so that exposure drift is not learnt as fog
    # Share of the gains lost in 16 steps at the peak rate, which leaves smooth changes to the view direction.
    exposure_decay: float = 0.25
    # The weight of known depths, as a share of the colours' mean squared error; 0 for no prior. They settle
    # where things lie, and then give way to the photos' detail: it halves in `depth_steps`, and falls on.
    depth: float = 0.4
    depth_steps: int = 100
    least_depth: float = 1.5e-4  # a weight that remains, or a glossy floor would sink to what it reflects

    def with_values(self, stored: dict[str, Any]) -> Self:
        """People edit run.json, so every value is checked."""
        kinds = {field.name: field.type for field in fields(self)}
        for name, value in stored.items():
            if name not in kinds or not 0 <= converted(name, value, kinds[name]) < math.inf:
                raise ValueError(f"the recipe cannot have {name} {value!r}")
        return replace(self, **stored)


def exposure_rate(space: Space) -> float:
    """Exposure drifts as a camera walks around."""
    return EXPOSURE_RATE * (space.kind == "unbounded")
