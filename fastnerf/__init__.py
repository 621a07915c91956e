"""Train NeRF and DIVeR radiance fields through fused Triton kernels.

Names are imported on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnerf.ablation import ablate as ablate
    from fastnerf.checkpoints import export_checkpoint as export_checkpoint
    from fastnerf.checkpoints import import_checkpoint as import_checkpoint
    from fastnerf.config import Config as Config
    from fastnerf.editing import Placed as Placed
    from fastnerf.editing import compose as compose
    from fastnerf.editing import swap as swap
    from fastnerf.errors import UserError as UserError
    from fastnerf.evaluation import evaluate as evaluate
    from fastnerf.fitting import fit as fit
    from fastnerf.meshing import mesh as mesh
    from fastnerf.poses import estimate_poses as estimate_poses
    from fastnerf.rendering import render as render
    from fastnerf.run import Run as Run
    from fastnerf.runs import load as load
    from fastnerf.scenes import load_scene as load_scene
    from fastnerf.viewer import view as view

_MODULES = {
    "Config": "config",
    "UserError": "errors",
    "evaluate": "evaluation",
    "fit": "fitting",
    "Run": "run",
    "load": "runs",
    "load_scene": "scenes",
    "render": "rendering",
    "mesh": "meshing",
    "view": "viewer",
    "ablate": "ablation",
    "import_checkpoint": "checkpoints",
    "export_checkpoint": "checkpoints",
    "compose": "editing",
    "swap": "editing",
    "Placed": "editing",
    "estimate_poses": "poses",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastnerf' has no attribute {name!r}")
    return getattr(import_module(f"fastnerf.{_MODULES[name]}"), name)
