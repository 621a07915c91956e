"""Train NeRF and DIVeR radiance fields through fused Triton kernels.

Names are imported on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnerf.config import Config as Config
    from fastnerf.core.errors import UserError as UserError
    from fastnerf.outputs.editing import Placed as Placed
    from fastnerf.outputs.editing import compose as compose
    from fastnerf.outputs.editing import swap as swap
    from fastnerf.outputs.evaluation import evaluate as evaluate
    from fastnerf.outputs.meshing import mesh as mesh
    from fastnerf.outputs.nerf_pytorch import export_checkpoint as export_checkpoint
    from fastnerf.outputs.nerf_pytorch import import_checkpoint as import_checkpoint
    from fastnerf.outputs.page import export_page as export_page
    from fastnerf.outputs.rendering import render as render
    from fastnerf.renderer import Renderer as Renderer
    from fastnerf.runs.format import load as load
    from fastnerf.runs.run import Run as Run
    from fastnerf.scenes import Scene as Scene
    from fastnerf.scenes import load_scene as load_scene
    from fastnerf.scenes.arrays import scene_from_arrays as scene_from_arrays
    from fastnerf.scenes.sfm import estimate_poses as estimate_poses
    from fastnerf.training.ablation import ablate as ablate
    from fastnerf.training.fit import fit as fit
    from fastnerf.viewer import view as view

_MODULES = {
    "Config": "config",
    "UserError": "core.errors",
    "evaluate": "outputs.evaluation",
    "fit": "training.fit",
    "Renderer": "renderer",
    "Run": "runs.run",
    "load": "runs.format",
    "Scene": "scenes",
    "load_scene": "scenes",
    "scene_from_arrays": "scenes.arrays",
    "render": "outputs.rendering",
    "mesh": "outputs.meshing",
    "view": "viewer",
    "ablate": "training.ablation",
    "import_checkpoint": "outputs.nerf_pytorch",
    "export_checkpoint": "outputs.nerf_pytorch",
    "export_page": "outputs.page",
    "compose": "outputs.editing",
    "swap": "outputs.editing",
    "Placed": "outputs.editing",
    "estimate_poses": "scenes.sfm",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastnerf' has no attribute {name!r}")
    return getattr(import_module(f"fastnerf.{_MODULES[name]}"), name)
