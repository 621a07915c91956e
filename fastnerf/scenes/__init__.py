"""Reading scenes. Every layout becomes one `Scene`, and nothing outside this package knows the layout."""

from fastnerf.scenes.layouts import needs_poses
from fastnerf.scenes.loading import load_scene
from fastnerf.scenes.scene import Scene, Split

__all__ = ["Scene", "Split", "load_scene", "needs_poses"]
