"""The model behind each method and recipe."""

from fastnerf.config import Config
from fastnerf.model import Model


def model_class(config: Config) -> type[Model]:
    if config.method != "nerf":
        from fastnerf.diver import Diver

        return Diver
    from fastnerf.nerf import FastNerf, PaperNerf

    return FastNerf if config.recipe == "fast" else PaperNerf
