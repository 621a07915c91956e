"""Train NeRF and DIVeR radiance fields through fused Triton kernels.

Names are imported on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnerf.config import Config as Config
    from fastnerf.errors import UserError as UserError
    from fastnerf.evaluation import evaluate as evaluate
    from fastnerf.fitting import fit as fit
    from fastnerf.run import Run as Run
    from fastnerf.runs import load as load
    from fastnerf.scenes import load_scene as load_scene

_MODULES = {
    "Config": "config",
    "UserError": "errors",
    "evaluate": "evaluation",
    "fit": "fitting",
    "Run": "run",
    "load": "runs",
    "load_scene": "scenes",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastnerf' has no attribute {name!r}")
    return getattr(import_module(f"fastnerf.{_MODULES[name]}"), name)
