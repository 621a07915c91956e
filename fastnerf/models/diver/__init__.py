"""DIVeR: features on voxel corners, one exact integral per voxel crossed, and a tiny decoder."""

from fastnerf.models.diver.model import Diver
from fastnerf.models.diver.stored import StoredDiver

__all__ = ["Diver", "StoredDiver"]
