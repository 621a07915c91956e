"""What the trainer and the renderers know of a model: rays in, pixels out, and how to optimise it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.recipe import Recipe
from fastnerf_kernels.optim_torch import Rule


class Pixels(NamedTuple):
    rgb: Tensor  # [..., 3]; a model leaves the background out, and a run adds it
    depth: Tensor  # [...] sum of weight * t, so zero for an empty ray; divide by opacity for a surface's t
    opacity: Tensor  # [...] sum of the weights


class Prediction(NamedTuple):
    passes: list[Pixels]  # the loss adds up their mean squared errors; the last is the picture
    penalty: Tensor | float = 0.0  # added to the loss


@dataclass(frozen=True)
class Group:
    """Parameters that share an update rule."""

    parameters: list[nn.Parameter]
    rate: float  # at the schedule's peak
    rule: Rule = "adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


class TrainingRays(NamedTuple):
    """What upkeep may know of the training views."""

    pixels: int
    every: Callable[[int], Iterator[Rays]]  # chunks of rays, through every nth pixel of every nth row


class Drawable(nn.Module, ABC):
    """A scene that can be drawn and saved."""

    chunk_rays = 32768  # the most rays that one call of `render` should get

    def __init__(self, config: Config, space: Space, backend: Backend) -> None:
        super().__init__()
        self.config, self.space, self.backend = config, space, backend

    @abstractmethod
    def render(self, rays: Rays) -> Pixels:
        """Repeatable pixels, without gradients. Leaves the model and the random state as they are."""

    @abstractmethod
    def render_between(self, rays: Rays, first: Tensor, last: Tensor) -> Pixels:  # [R] each
        """`render`, of only what lies between two values of `t`."""

    @abstractmethod
    def density(self, points: Tensor) -> Tensor:  # [N, 3] from `Space.points` -> [N]
        """Density per unit of model length; zero wherever rendering skips."""

    def export(self) -> dict[str, Tensor]:
        """What rendering needs: the model file. Resuming stores `state_dict()`."""
        return self.state_dict()


class Model(Drawable):
    """Built on the CPU from its settings alone, then moved to the backend's device."""

    scale_per_ray = 16.0  # the most that the loss is scaled by for fp16, over the rays in a batch

    def __init__(self, config: Config, space: Space, backend: Backend, recipe: Recipe | None = None) -> None:
        super().__init__(config, space, backend)
        self.recipe = recipe or self.resolve(config, space)

    @classmethod
    @abstractmethod
    def resolve(cls, config: Config, space: Space) -> Recipe:
        """The recipe of a new run."""

    @classmethod
    @abstractmethod
    def complete(cls, config: Config, space: Space, backend: Backend, image_size: int) -> Config:
        """Fill in the budget, batch and whatever else is unset; refuse what the model cannot do."""

    @classmethod
    @abstractmethod
    def memory(cls, config: Config, space: Space, backend: Backend) -> int:
        """An estimate of the bytes that training needs, the images aside."""

    @classmethod
    def tilings(cls, backend: Backend) -> list[tuple[int, ...]]:
        """Candidates for `Backend.tiling`. The first use on a card keeps the fastest that is right there."""
        return [()]

    @classmethod
    def stored(
        cls,
        config: Config,
        space: Space,
        backend: Backend,
        tensors: dict[str, Tensor],
        recipe: Recipe | None = None,
    ) -> Drawable:
        """The scene in a model file, on the backend's device."""
        with torch.random.fork_rng(devices=[]):
            model = cls(config, space, backend, recipe)
        model.restore(tensors)
        return model.to(backend.device)

    def begin(self, asked: Config, image_size: int) -> None:
        """Called before a run starts or is restored, with the settings as the user gave them."""

    @abstractmethod
    def predict(self, rays: Rays, jitter: Tensor) -> Prediction:  # jitter: [R] uniform in [0, 1)
        """Training's forward pass.

        When fused, it and its backward pass replay as a CUDA graph: shapes are fixed, nothing is read on
        the host, and whatever changes between steps lives in a tensor that is updated in place.
        """

    @abstractmethod
    def groups(self) -> list[Group]:
        """The parameters being trained now. The last group has the network's rate."""

    def tuned_groups(self) -> list[Group]:
        """The groups, with all rates scaled so that the network's is `--learning-rate`."""
        groups, asked = self.groups(), self.config.learning_rate
        return [replace(x, rate=asked * x.rate / groups[-1].rate) for x in groups] if asked else groups

    @abstractmethod
    def rate(self, step: int, progress: float) -> float:
        """The share of its peak learning rate that each group gets, `progress` of the way to the end."""

    def maintain(self, step: int, progress: float, training: TrainingRays) -> bool:
        """Upkeep before each step, outside the graph; called once more, with progress 1, at the end.

        Says whether it replaced the parameters, which then need a new optimiser and graph.
        """
        return False

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Take on the result of `state_dict()`."""
        self.load_state_dict(tensors)
