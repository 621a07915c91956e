"""nerfbaselines' `Method` protocol. Its cameras look along +z with +y down, and it undistorts the images."""

import ast
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnerf.core import backend
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.outputs.depth import surface_depth
from fastnerf.runs import format as runs
from fastnerf.runs.tensors import Position, write_tensors
from fastnerf.scenes.arrays import scene_from_arrays
from fastnerf.scenes.capture import FROM_CV
from fastnerf.training import preparation

STEPS = {"cuda": 30_000, "cpu": 3000}  # nerfbaselines counts steps, so a time cannot be the budget


class Nerf:
    """`config_overrides` are the fields of `Config`. A checkpoint is a run folder, which cannot resume."""

    ID, METHOD = "fastnerf-nerf", "nerf"

    def __init__(
        self,
        *,
        checkpoint: str | None = None,
        train_dataset: Any = None,
        config_overrides: dict | None = None,
    ) -> None:
        settings = {name: _parsed(value) for name, value in (config_overrides or {}).items()}
        self.checkpoint = checkpoint
        chosen = backend.choose(settings.get("device", "auto"), settings.get("precision", "auto"))
        if checkpoint:
            self.run = runs.load(
                checkpoint, settings.get("device", "auto"), settings.get("precision", "auto")
            )
            return
        if "seconds" in settings:
            raise UserError("nerfbaselines needs the number of steps beforehand. Set steps, not seconds.")
        cameras, metadata = train_dataset["cameras"], train_dataset["metadata"]
        defaults = {"method": self.METHOD, "steps": STEPS[chosen.device.type], "downscale": 1}
        defaults["background"] = "white" if np.all(metadata.get("background_color", 0) == 255) else "black"
        defaults["space"] = "forward" if metadata.get("type") == "forward-facing" else "auto"
        config = preparation.arguments(None, defaults | settings)[1]
        scene = scene_from_arrays(
            train_dataset["images"],
            cameras.poses * FROM_CV,
            cameras.intrinsics,
            test=[],
            **asdict(config.reading()) | {"masks": train_dataset.get("masks")},
        )
        start = preparation.Start(config, config, scene, scene, {})
        self.run, self.trainer, _ = preparation.build(Path(), start, chosen)
        self.steps = self.trainer.train()

    @classmethod
    def get_method_info(cls) -> dict[str, Any]:
        return {
            "method_id": cls.ID,
            "required_features": frozenset({"color"}),
            "supported_camera_models": frozenset({"pinhole"}),
            "supported_outputs": ("color", "depth", "accumulation"),
            "can_resume_training": False,
        }

    def get_info(self) -> dict[str, Any]:
        return self.get_method_info() | {
            "num_iterations": self.run.config.steps or self.run.step,
            "batch_size": self.run.config.batch_rays,
            "loaded_checkpoint": self.checkpoint,
            "loaded_step": self.run.step if self.checkpoint else None,
            "hparams": {name: str(value) for name, value in asdict(self.run.config).items()},
        }

    def train_iteration(self, step: int) -> dict[str, float]:
        if self.checkpoint:
            raise UserError(f"{self.checkpoint} holds a model and no optimiser, so it cannot train further.")
        next(self.steps)
        self.run.step, self.run.seconds = self.trainer.step, self.trainer.seconds
        if self.trainer.progress >= 1:
            self.trainer.finish()
        error = max(float(self.trainer.error), 1e-10)
        return {"loss": error, "psnr": -10 * math.log10(error)}

    def render(self, camera: Any, *, options: dict | None = None) -> dict[str, np.ndarray]:
        pose, lens = (torch.tensor(x).double() for x in (camera.poses * FROM_CV, camera.intrinsics))
        size = torch.tensor(camera.image_sizes).long()
        pixels = self.run.render_view(Cameras(pose.view(1, 3, 4), lens.view(1, 4), size.view(1, 2)), 0)
        outputs = {"color": pixels.rgb, "depth": surface_depth(pixels), "accumulation": pixels.opacity}
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def save(self, path: str) -> None:
        runs.write_manifest(Path(path), self.run)
        write_tensors(
            Path(path, runs.MODEL), self.run.model.export(), Position(self.run.step, self.run.seconds)
        )


class Diver(Nerf):
    ID, METHOD = "fastnerf-diver", "diver64"


def _parsed(value: Any) -> Any:
    """`--set` gives every value as text."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    return value
