"""NeRF: one network, and two recipes for sampling and training it."""

from fastnerf.nerf.fast import FastNerf
from fastnerf.nerf.paper import PaperNerf

__all__ = ["FastNerf", "PaperNerf"]
