"""Editing a camera path. Every edit is written to the run's folder, where a later tab finds it."""

import itertools
import logging
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnerf.core.cameras import Cameras
from fastnerf.outputs import camera_paths
from fastnerf.outputs.rendering import MAX_SIDE
from fastnerf.viewer.stage import Stage, reporting

log = logging.getLogger(__name__)
BLUE = (40, 110, 240)
SEGMENTS = 24  # of the drawn path, from each key to the next


class Keyframes:
    def __init__(
        self, client: Any, stage: Stage, current: Callable[[], Cameras], visit: Callable[[Cameras], None]
    ) -> None:
        self.scene, self.stage, self.current, self.visit = client.scene, stage, current, visit
        self.keys: list[Cameras] = []
        self.markers: list[Any] = []
        self.line: Any = None
        self.folder, gui = stage.run.folder or Path(), client.gui
        size = stage.run.cameras["train"].sizes[0].tolist()
        with gui.add_folder("Camera path"):
            gui.add_button("Add keyframe").on_click(self._add)
            self.chosen = gui.add_dropdown("Keyframe", ["none"])
            gui.add_button_group("", ("Go to", "Replace", "Remove", "Clear")).on_click(self._edit)
            self.frames = gui.add_slider("Frames", 2, 1200, 1, 120)
            self.width = gui.add_number("Width", size[0], min=1, max=MAX_SIDE, step=1)
            self.height = gui.add_number("Height", size[1], min=1, max=MAX_SIDE, step=1)
            gui.add_button("Save path").on_click(self._save)
            self.note = gui.add_text("Path", "", multiline=True, disabled=True)

        kept = sorted(self.folder.glob("keyframes-*.json"))
        free = (
            f for f in itertools.chain(kept, self._numbered("keyframes")) if f not in stage.keyframe_files
        )
        self.file = next(free)
        stage.keyframe_files.add(self.file)
        with reporting(self.note):
            if stage.run.folder and self.file.exists():
                keys = camera_paths.load(self.file, stage.run.cameras["train"])
                self.keys = [keys.select([index]) for index in range(len(keys))]
            self._show(len(self.keys))

    def release(self) -> None:
        """Let another tab take up these keyframes."""
        self.stage.keyframe_files.discard(self.file)

    @property
    def _index(self) -> int:
        return int(self.chosen.value) - 1 if self.keys else -1

    async def _add(self, _: Any) -> None:
        self.keys.insert(index := self._index + 1, self.current())
        self._changed(index + 1)

    async def _edit(self, event: Any) -> None:
        if not self.keys:
            return
        action, index = event.target.value, self._index
        if action == "Go to":
            return self.visit(self.keys[index])
        if action == "Clear":
            self.keys.clear()
        else:
            self.keys[index : index + 1] = [self.current()] if action == "Replace" else []
        self._changed(min(index + 1, len(self.keys)))

    async def _save(self, _: Any) -> None:
        if len(self.keys) < 2:
            self.note.value = "add at least two keyframes"
            return
        file = next(file for file in self._numbered("path") if not file.exists())
        with reporting(self.note):
            camera_paths.save(file, self._path(int(self.frames.value)))
            command = ["fastnerf", "render", self.folder, "--path", file, "--out", file.with_suffix(".mp4")]
            self.note.value = shlex.join(map(str, command))
            log.info("Saved a camera path: %s", self.note.value)

    def _changed(self, chosen: int) -> None:
        self._show(chosen)
        with reporting(self.note):
            if self.stage.run.folder and self.keys:
                camera_paths.save(self.file, self._sized())
            elif self.stage.run.folder:
                self.file.unlink(missing_ok=True)

    def _show(self, chosen: int) -> None:
        self.chosen.options = [str(number + 1) for number in range(len(self.keys))] or ["none"]
        self.chosen.value = self.chosen.options[chosen - 1]
        self.note.value = f"keyframes: {len(self.keys)}"
        for node in filter(None, [*self.markers, self.line]):
            node.remove()
        self.markers = [
            self.stage.marker(self.scene, f"/keys/{n}", key, BLUE) for n, key in enumerate(self.keys)
        ]
        self.line = None
        if len(self.keys) > 1:
            points = self.stage.shown(self._path(SEGMENTS * (len(self.keys) - 1) + 1).poses[..., 3])
            segments = np.stack([points[:-1], points[1:]], axis=1)
            self.line = self.scene.add_line_segments(
                "/path", segments, BLUE, thickness=2, thickness_units="screen"
            )
        if self.keys:  # the one just made is where the camera is; the tab shows it after a move
            self.markers[chosen - 1].visible = False

    def _path(self, frames: int) -> Cameras:
        return camera_paths.through(self._sized(), frames, self.stage.focus)

    def _sized(self) -> Cameras:
        """The keys at the chosen size, each as tall a view as the window showed."""
        size = torch.tensor([self.width.value, self.height.value]).long().clamp(1, MAX_SIDE)
        focals = [key.intrinsics[0, :2] * size[1] / key.sizes[0, 1] for key in self.keys]
        keys = [camera_paths.pinholes(key.poses, focal, size) for key, focal in zip(self.keys, focals)]
        return Cameras(*map(torch.cat, zip(*(key.tensors().values() for key in keys))))

    def _numbered(self, stem: str) -> Iterator[Path]:
        return (self.folder / f"{stem}-{number}.json" for number in itertools.count(1))
