"""From the arguments of `fit` to a trainer. Nothing here changes what an earlier run wrote."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastnerf.config import Config
from fastnerf.core import distributed
from fastnerf.core.backend import Backend
from fastnerf.core.errors import Mismatch, UserError
from fastnerf.models.select import model_class
from fastnerf.runs import check, identity, successor
from fastnerf.runs import format as runs
from fastnerf.runs.format import Manifest
from fastnerf.runs.run import Run
from fastnerf.runs.tensors import Position, read_position
from fastnerf.scenes import Scene, load_scene, needs_poses, sfm
from fastnerf.training import checkpoint, defaults
from fastnerf.training.loop import Trainer

Source = Path | Scene | None


@dataclass(frozen=True)
class Save:
    """What a run carries on from."""

    folder: Path
    manifest: Manifest
    position: Position


@dataclass(frozen=True)
class Start:
    asked: Config
    config: Config  # with a resumed run's settings
    source: Source
    scene: Scene
    unposed: identity.Digests  # the photos or video, if `fit` found the scene's poses
    save: Save | None = None
    done: bool = False  # the save has spent the budget already

    @property
    def given(self) -> Scene | None:
        return self.source if isinstance(self.source, Scene) else None


def arguments(scene: str | os.PathLike | Scene | None, settings: dict[str, Any]) -> tuple[Source, Config]:
    if unknown := settings.keys() - Config.__dataclass_fields__.keys():
        raise UserError(f"fit has no setting {min(unknown)!r}; fastnerf.Config lists them.")
    if isinstance(scene, Scene):
        return scene, Config(**asdict(scene.settings) | settings)
    if not isinstance(scene, str | os.PathLike | None):
        raise UserError(f"fit takes a path or a Scene, not {type(scene).__name__}. See scene_from_arrays.")
    return None if scene is None else Path(scene).expanduser(), Config(**settings)


def read(folder: Path, source: Source, config: Config, resume: bool, overwrite: bool) -> Start:
    """With both `resume` and `overwrite`, the run in `folder` resumes only if it is the one asked for."""
    place = successor.latest_save(folder) if resume else None
    if place == folder and overwrite:
        with suppress(Mismatch):
            return _resumed(folder, place, source, config, exact=True)
    elif place:
        return _resumed(folder, place, source, config, exact=False)
    elif resume and not overwrite and (folder / runs.MODEL).exists():
        raise UserError(
            f"{folder} has a model but no {runs.RESUME}, so it cannot resume. Choose another --out."
        )
    if not (isinstance(source, Path) and needs_poses(source)):
        return Start(config, config, source, load_scene(source, config), {})
    photos, unposed = source, identity.of_unposed(source)
    posed = distributed.on_first(lambda: _posed(folder, photos, unposed, config.masks))
    return Start(config, config, source, load_scene(posed, config), unposed)


def _posed(folder: Path, photos: Path, digests: identity.Digests, masks: str | None) -> Path:
    """The scene that is made from these photos or this video, once."""
    posed = folder / runs.POSED / sfm.fingerprint(photos, sfm.masks_of(photos, masks))
    with suppress(UserError):
        earlier = runs.read_manifest(folder)
        if earlier.scene and earlier.scene.name == posed.name:
            # An edit may keep a file's name and size, and so the fingerprint.
            edited = earlier.images.get(identity.UNPOSED, digests) != digests
            posed = posed.parent / identity.combined(digests) / posed.name if edited else earlier.scene
    if not posed.exists():
        sfm.estimate_poses(photos, posed, masks=masks)
    return posed


def _resumed(folder: Path, place: Path, source: Source, asked: Config, exact: bool) -> Start:
    """Unless `exact`, no scene means the run's own, and no settings as well mean its settings."""
    manifest, position = runs.read_manifest(place), read_position(place / runs.RESUME)
    config = defaults.resumed(asked, manifest.config, implied=source is None and not exact)
    unposed = manifest.images.get(identity.UNPOSED, {})

    def refuse(difference: str | None) -> None:
        if difference:
            name = source.name if isinstance(source, Scene) else source or "the built-in scene"
            raise Mismatch(f"Cannot resume {folder} on {name}: {difference}. --overwrite starts again.")

    if source is None and not exact:
        source = manifest.scene
        if source is None and manifest.images:
            raise UserError(f"{folder} was trained on a scene in memory. Give that Scene to fastnerf.fit.")
    elif isinstance(source, Path) and needs_poses(source):
        if unposed and (found := identity.of_unposed(source)) != unposed:
            refuse(identity.change(unposed, found, sorted(unposed.keys() - found.keys())))
        if not unposed and manifest.scene != folder / runs.POSED / sfm.fingerprint(source):  # as in format 1
            refuse("it has other images")
        source = manifest.scene
    scene = load_scene(source, config)
    refuse(identity.difference(scene, runs.read_cameras(place), manifest.images, "train"))
    refuse(identity.depth_difference(scene, manifest.images))

    done = _spent(config, position)
    if done and not position.finished and _spent(manifest.config, position):  # stopped after its last step
        config, done = replace(config, steps=manifest.config.steps, seconds=manifest.config.seconds), False
    return Start(asked, config, source, scene, unposed, Save(place, manifest, position), done)


def _spent(config: Config, position: Position) -> bool:
    return config.progress(position.step, position.seconds) >= 1


def build(folder: Path, start: Start, backend: Backend) -> tuple[Run, Trainer, Scene]:
    """Check the kernels, settle every default, and make the model. The scene is at the run's downscale."""
    config, scene, save = start.config, start.scene, start.save
    space = save.manifest.space if save else defaults.new_space(config, scene)
    cameras = scene.splits["train"].cameras
    scene = replace(scene, space=space)  # a run keeps its own, whatever would be chosen today
    model_class(config).complete(config, space, backend, int(cameras.sizes.max()))  # refuses before the wait
    backend = check.agreed(backend, config, space, cameras)
    config, scene = defaults.plan(config, scene, backend, builtin=scene.layout == "built-in")
    if (config.batch_rays or 0) % distributed.size():
        raise UserError(f"--batch-rays {config.batch_rays} must divide among {distributed.size()} processes.")
    torch.manual_seed(config.seed)
    model = model_class(config)(config, space, backend, save.manifest.recipe if save else None)
    model.begin(start.asked, int(scene.splits["train"].cameras.sizes.max()))
    trainer = (
        checkpoint.restore(save.folder, model, scene) if save else Trainer(model.to(backend.device), scene)
    )

    splits = {name: split.cameras for name, split in scene.splits.items()}
    run = Run(model, splits, scene.path, folder, trainer.step, trainer.seconds)
    run.images = identity.of_scene(scene) | ({identity.UNPOSED: start.unposed} if start.unposed else {})
    if run.images and model.recipe.depth and config.depth_prior == "auto":
        run.images[identity.DEPTHS] = identity.of_depths(scene)
    run.data = start.given
    run.history = runs.extended(save.manifest.history if save else [], backend, trainer.step)
    return run, trainer, scene
