"""DIVeR: features on voxel corners, one exact integral per voxel crossed, and a tiny decoder."""

from fastnerf.models.diver.model import Diver

__all__ = ["Diver"]
