"""The commands that edit DIVeR runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, subcommand

from fastnerf.config import Box
from fastnerf.core.errors import UserError


@dataclass(frozen=True)
class Compose:
    """Place several DIVeR runs in one scene."""

    runs: Positional[list[Path]]
    """Run folders; one may be given twice. The first lends its cameras and background."""
    out: Path
    """The new run's folder."""
    move: tuple[tuple[float, float, float], ...] = ()
    """x y z for each run in turn, in its scene's units."""
    rotate: tuple[tuple[float, float, float], ...] = ()
    """Degrees about x, y and z for each run in turn, around the middle of its box."""
    scale: tuple[float, ...] = ()
    """A factor for each run in turn, around the middle of its box."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def apply(self) -> None:
        from fastnerf.outputs import editing

        each: list[dict[str, Any]] = [{"run": run} for run in self.runs]
        for name in ("move", "rotate", "scale"):
            values = getattr(self, name)
            if len(values) not in (0, len(each)):
                raise UserError(f"--{name} needs values for each of the {len(each)} runs, not {len(values)}.")
            for fields, value in zip(each, values):
                fields[name] = value
        editing.compose([editing.Placed(**fields) for fields in each], self.out, self.device)


@dataclass(frozen=True)
class Swap:
    """Exchange two objects of a DIVeR run."""

    run: Positional[Path]
    """A run folder."""
    first: Box
    """A box around one object, in the scene's coordinates: lowest corner, then highest."""
    second: Box
    """A box around the other."""
    out: Path
    """The new run's folder."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def apply(self) -> None:
        from fastnerf.outputs import editing

        editing.swap(self.run, self.first, self.second, self.out, self.device)


def edit(
    action: Annotated[Compose, subcommand("compose", prefix_name=False)]
    | Annotated[Swap, subcommand("swap", prefix_name=False)],
) -> None:
    """Compose DIVeR runs, or swap two objects in one."""
    action.apply()


COMMANDS: dict = {"edit": edit}
