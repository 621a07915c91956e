"""The `ablate` command, which takes `fit`'s flags with several values each."""

from dataclasses import Field, fields, make_dataclass
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args

from tyro.conf import Positional

from fastnerf.config import Config, SceneConfig

# What must be equal for scores to be comparable: the images, the machine and the budget.
SHARED = {field.name for field in fields(SceneConfig)} - {"train_views"} | {"device", "steps", "seconds"}
SWEPT = [field for field in fields(Config) if field.name not in SHARED]


def _repeated(field: Field) -> tuple[str, Any, tuple]:
    """Turn `grid: int | None = None` into `grid: tuple[int, ...] = ()`."""
    value: Any = get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type
    return field.name, tuple[value, ...], ()


if TYPE_CHECKING:
    RepeatedFields = Config
else:
    RepeatedFields = make_dataclass("RepeatedFields", map(_repeated, SWEPT), bases=(Config,), frozen=True)


class Flags(RepeatedFields):
    """Several values make a sweep."""

    def __post_init__(self) -> None:
        """Each row is checked when it becomes a `Config`."""

    def settings(self) -> dict[str, Any]:
        """What holds for every row."""
        shared = {name: getattr(self, name) for name in SHARED}
        return shared | {name: values[0] for name, values in self._given().items() if len(values) == 1}

    def sweep(self) -> dict[str, tuple]:
        return {name: values for name, values in self._given().items() if len(values) > 1}

    def _given(self) -> dict[str, tuple]:
        return {field.name: getattr(self, field.name) for field in SWEPT}


def ablate(
    scenes: Positional[tuple[Path, ...]] = (),
    *,
    out: Path | None = None,
    views: int = 8,
    split: str = "test",
    seeds: tuple[int, ...] = (),
    lpips: bool = False,
    training: Flags,
) -> None:
    """Compare settings at an equal budget: NeRF's nine rows, or a sweep such as --pos-freqs 0 5 10.

    Each row trains for --steps or --seconds, by default 120 seconds. The nine rows use --recipe paper, except
    on a CPU with no budget given, where they take 1500 fast steps. Repeat the command after an interruption.

    Args:
        scenes: Scene folders, over which scores are averaged. By default, the built-in scene.
        out: A folder for the runs, table.csv, runs.csv and sheet.png. By default, runs/SCENE-ablation.
        views: Score at most this many views, evenly spaced.
        split: The views to score: test, val or train.
        seeds: Train each row with each of these, and report the mean and standard deviation.
        lpips: Add LPIPS on VGG, whose weights are downloaded on first use.
    """
    from fastnerf.core import distributed
    from fastnerf.training import ablation

    table = ablation.ablate(scenes, out, training.sweep(), views, split, seeds, lpips, **training.settings())
    distributed.on_first(lambda: print(table))


COMMANDS = {"ablate": ablate}
