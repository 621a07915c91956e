"""From the user's flags to a run's settings: defaults that suit the device, and early refusals."""

import logging
from dataclasses import asdict, replace

from fastnerf.config import Config, flag
from fastnerf.core.backend import Backend
from fastnerf.core.errors import Mismatch, UserError
from fastnerf.core.space import Space
from fastnerf.models.select import model_class
from fastnerf.scenes import Scene
from fastnerf.scenes.backdrop import find_backdrop

log = logging.getLogger(__name__)
GPU_PIXELS, CPU_PIXELS = 2_500_000, 50_000  # most in an image, unless --downscale says otherwise
BUILTIN_CPU_SECONDS = 110
FREE_ON_RESUME = ("steps", "seconds", "device", "precision")


def new_space(config: Config, scene: Scene) -> Space:
    """DIVeR has no voxels where no photo looked. There their mean colour is a better guess than black."""
    if (
        config.method == "nerf"
        or config.background != "auto"
        or scene.space.kind == "bounded"
        or scene.has_alpha
    ):
        return scene.space
    return replace(scene.space, background=find_backdrop(scene.splits["train"].views).mean)


def plan(config: Config, scene: Scene, backend: Backend, builtin: bool) -> tuple[Config, Scene]:
    """Settle every unset field, and refuse a run that cannot fit in memory."""
    asked = config
    if config.downscale is None:
        while _largest(scene) > (GPU_PIXELS if backend.gpu else CPU_PIXELS):
            scene = scene.reduced(2 * scene.downscale)
    config = replace(config, downscale=scene.downscale)
    if builtin and not backend.gpu and config.steps is None and config.seconds is None:
        config = replace(config, seconds=BUILTIN_CPU_SECONDS)
    image_size = int(scene.splits["train"].cameras.sizes.max())
    config = model_class(config).complete(config, scene.space, backend, image_size)
    _check_memory(config, scene, backend)

    log.info("%s\nTraining %s, %s recipe, on %s", scene.describe(), config.method, config.recipe, backend)
    if picked := [f"{flag(k)} {v}" for k, v in asdict(config).items() if v != getattr(asked, k)]:
        log.info("Picked %s", " ".join(picked))
    if not backend.gpu:
        paper = "The paper recipe takes weeks on a CPU: expect a blurry picture, or use --recipe fast."
        fast = "On a CPU, expect a good small picture in a few minutes, and a full-size one in ten or more."
        log.info(paper if config.recipe == "paper" else fast)
    return config, scene


def resumed(asked: Config, stored: Config, implied: bool) -> Config:
    """The stored settings, with a new budget or device if one is asked for. Any other change is refused.

    With `implied`, asking for nothing else means the stored settings, not the defaults.
    """
    free = {name: getattr(asked, name) for name in FREE_ON_RESUME}
    if implied and asked == Config(**free):
        asked = replace(stored, **free)
    asked = replace(asked, check_cameras=asked.check_cameras and stored.check_cameras)
    differences = [
        f"{flag(name)} is {value} here but was {getattr(stored, name)}"
        for name, value in asdict(asked).items()
        if name not in FREE_ON_RESUME and value is not None and value != getattr(stored, name)
    ]
    if differences:
        raise Mismatch(
            f"Cannot resume with other settings: {'; '.join(differences)}. Repeat the first command's flags."
        )
    budget = stored if asked.steps is None and asked.seconds is None else asked
    return replace(
        stored, steps=budget.steps, seconds=budget.seconds, device=asked.device, precision=asked.precision
    )


def _largest(scene: Scene) -> int:
    return int(scene.splits["train"].cameras.sizes.prod(dim=1).max())


def _check_memory(config: Config, scene: Scene, backend: Backend) -> None:
    model, free = model_class(config).memory(config, scene.space, backend), backend.free_memory()
    images = scene.splits["train"].nbytes
    room = min(free - model, Backend.host_memory())  # images pass through the host
    if model >= free:
        smaller = "--batch-rays" if config.method == "nerf" else "--grid or --batch-rays"
        raise UserError(
            f"Training needs about {model / 1e9:.1f} GB and {free / 1e9:.1f} GB is free. Lower {smaller}."
        )
    if images > room:
        downscale = int(scene.downscale * (images / room) ** 0.5) + 1
        raise UserError(
            f"The images need {images / 1e9:.1f} GB, and {room / 1e9:.1f} GB is free beside the model. "
            f"Use --downscale {downscale}."
        )
