"""Every training setting, once. A field `batch_rays` is the flag `--batch-rays`."""

import math
import os
from dataclasses import dataclass, fields
from typing import Literal, cast

from fastnerf.core.errors import UserError, check_range
from fastnerf.core.fields import converted

Precision = Literal["auto", "fp16", "bf16", "fp32"]
Box = tuple[float, float, float, float, float, float]


@dataclass(frozen=True)
class SceneConfig:
    """How to read a scene."""

    downscale: int | None = None
    """Divide the image size that the poses describe by this. By default it suits the device."""
    space: Literal["auto", "bounded", "forward", "unbounded"] = "auto"
    """An object in a box, a forward-facing capture or a walk-around; auto decides from the geometry."""
    box: Box | None = None
    """The part that gets the detail, lowest corner then highest. --space bounded models it alone."""
    background: Literal["auto", "white", "black"] = "auto"
    """Colour behind transparent pixels and empty space; auto follows the layout."""
    train_all: bool = False
    """In a scene with no split of its own, train on every image, holding none out."""
    train_views: int | None = None
    """Train on this many views, evenly spaced."""
    train_indices: tuple[int, ...] | None = None
    """Train on exactly these views, counted from 0 among the scene's training views."""
    pixel_corners: bool = False
    """Shoot rays through pixel corners, as NeRF's release does, instead of centres."""
    masks: str | None = None
    """A folder of masks, named after the images. By default, masks/ beside the images."""
    mask_meaning: Literal["object", "ignore", "listed"] | None = None
    """Zero is the space around an object, or is ignored; listed skips masks/. By default the masks decide."""
    check_cameras: bool = True
    """Whether cameras are checked, and depths measured, against the images; the flag turns that off."""

    def __post_init__(self) -> None:
        if isinstance(self.masks, str | os.PathLike):  # a run finds them again from any folder
            object.__setattr__(self, "masks", os.path.abspath(os.path.expanduser(self.masks)))
        for field in fields(self):
            value = converted(flag(field.name), getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
            if field.name in LIMITS:
                check_range(flag(field.name), value, *LIMITS[field.name])
        if self.masks is not None and self.mask_meaning == "listed":
            raise UserError("--masks has no effect with --mask-meaning listed")
        if self.box is not None:
            object.__setattr__(self, "box", checked_box("--box", self.box))
        if (indices := self.train_indices) is not None:
            if not indices or min(indices) < 0 or len(set(indices)) < len(indices):
                raise UserError(f"--train-indices takes different indices from 0 up, not {indices}")
            if self.train_views:
                raise UserError("Give --train-views or --train-indices, but not both.")

    def reading(self) -> "SceneConfig":
        """These fields alone, without a `Config`'s."""
        return SceneConfig(**{field.name: getattr(self, field.name) for field in fields(SceneConfig)})


@dataclass(frozen=True)
class Config(SceneConfig):
    """How to train."""

    method: Literal["nerf", "diver64", "diver32"] = "nerf"
    """The model: NeRF's MLP, or DIVeR's voxels with a decoder 64 or 32 wide."""
    recipe: Literal["fast", "paper"] = "fast"
    """The quickest way to a good picture, or the paper's own."""
    steps: int | None = None
    """Train for this many steps."""
    seconds: float | None = None
    """Train for this long; the learning rate follows the clock. With --steps, the first to run out."""
    batch_rays: int | None = None
    """Rays a step. NeRF takes 4096 on a GPU and fewer on a CPU."""
    learning_rate: float | None = None
    """The peak rate of NeRF's network or DIVeR's decoder; DIVeR's features follow in proportion."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Precision = "auto"
    """Operands of matrix products. fp16 runs the Triton kernels; auto takes the fastest."""
    seed: int = 0
    """Seeds the weights and every batch."""
    depth_prior: Literal["auto", "photos", "none"] = "auto"
    """Fast recipe: train on depths too. photos finds them in the images; auto prefers depth maps."""

    pos_freqs: int = 10
    """NeRF: encoding frequencies for positions; 0 leaves the raw input."""
    dir_freqs: int = 4
    """NeRF: encoding frequencies for view directions."""
    view_dirs: bool = True
    """NeRF: whether colour depends on the view direction; the flag turns that off."""
    coarse_samples: int = 64
    """NeRF, paper recipe: stratified samples a ray."""
    fine_samples: int = 128
    """NeRF, paper recipe: further samples for the fine network; 0 means one network."""

    grid: int | None = None
    """DIVeR: voxels along the box's longest side. By default it follows the image size."""
    quantize: bool = False
    """DIVeR: train features through tanh and store them as bytes."""
    integrator: Literal["deterministic", "random"] = "deterministic"
    """DIVeR: the exact mean over each chord, or a random sample of it."""
    features: Literal["auto", "implicit", "explicit"] = "auto"
    """DIVeR: only an MLP that generates the features, or only stored ones; auto follows the recipe."""

    def __post_init__(self) -> None:
        super().__post_init__()
        nerf = self.method == "nerf"
        for names, applies, needs in (
            (("depth_prior",), self.recipe == "fast", "--recipe fast"),
            (("pos_freqs", "dir_freqs", "view_dirs"), nerf, "--method nerf"),
            (("coarse_samples", "fine_samples"), nerf and self.recipe == "paper", "NeRF's --recipe paper"),
            (("grid", "quantize", "integrator", "features"), not nerf, "--method diver64 or diver32"),
        ):
            for name in names:
                if not applies and getattr(self, name) != getattr(Config, name):
                    raise UserError(f"{flag(name)} has an effect only with {needs}")

    def progress(self, step: int, seconds: float) -> float:
        """The share of the budget that is spent, from 0 to 1."""
        return min(
            1, max(step / self.steps if self.steps else 0, seconds / self.seconds if self.seconds else 0)
        )


LIMITS: dict[str, tuple[float, float]] = {
    "downscale": (1, 1024),
    "train_views": (1, 1_000_000),
    "steps": (1, 1_000_000_000),
    "seconds": (0.001, 1_000_000_000),
    "batch_rays": (1, 262_144),
    "learning_rate": (1e-9, 10),
    "seed": (0, 2**32 - 1),
    "pos_freqs": (0, 16),
    "dir_freqs": (0, 16),
    "coarse_samples": (3, 1024),
    "fine_samples": (0, 1024),
    "grid": (4, 1024),
}


def checked_box(name: str, box: Box) -> Box:
    if len(box) != 6 or not all(0 < high - low < math.inf for low, high in zip(box, box[3:])):
        raise UserError(f"{name} takes the lowest corner and then the highest, not {tuple(box)}")
    return cast(Box, tuple(map(float, box)))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
