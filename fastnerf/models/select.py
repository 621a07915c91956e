"""The model behind each method and recipe."""

from fastnerf.config import Config
from fastnerf.models.base import Model


def model_class(config: Config) -> type[Model]:
    if config.method != "nerf":
        from fastnerf.models.diver import Diver

        return Diver
    from fastnerf.models.nerf import FastNerf, PaperNerf

    return FastNerf if config.recipe == "fast" else PaperNerf
