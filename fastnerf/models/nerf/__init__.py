"""NeRF: one network, and two recipes for sampling and training it."""

from fastnerf.models.nerf.fast import FastNerf
from fastnerf.models.nerf.paper import PaperNerf

__all__ = ["FastNerf", "PaperNerf"]
