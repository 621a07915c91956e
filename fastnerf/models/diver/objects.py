"""Finding an object among a grid's voxels by their features, and moving it."""

from dataclasses import replace

import torch
from torch import Tensor

from fastnerf.models.diver.grid import Grid
from fastnerf.models.diver.part import Part

CLUSTERS = 12, 16, 20  # one clustering alone sometimes joins a patch of the object to the floor
ROUNDS = 25
CONTINUES = 0.3  # a cluster with this share of its voxels around the box is backdrop
VOTES = 3  # rounds in which each voxel sides with its neighbours


def k_means(points: Tensor, clusters: int) -> Tensor:  # [N, D] -> [N]
    """Lloyd's algorithm from evenly spaced points, so that it is repeatable."""
    centres = points[torch.linspace(0, len(points) - 1, clusters, device=points.device).long()]
    for _ in range(ROUNDS):
        labels = torch.cdist(points, centres).argmin(dim=1)
        sizes = labels.bincount(minlength=clusters)[:, None]
        centres = torch.where(
            sizes > 0, torch.zeros_like(centres).index_add_(0, labels, points) / sizes, centres
        )
    return labels


def segment(part: Part, inside: Tensor, surround: Tensor) -> Tensor:  # [V] bool, all three
    """The voxels `inside` a box, less the backdrop: what carries on into its `surround`, like a floor."""
    region = (inside | surround).nonzero().squeeze(1)
    middles = torch.full((len(region), 3), 0.5, device=region.device)
    features = part.grid.interpolate(part.values(), region, middles)
    votes = torch.zeros_like(inside, dtype=torch.float32)
    for clusters in CLUSTERS:
        labels = k_means(features, clusters)
        outside = labels[surround[region]].bincount(minlength=clusters) / labels.bincount(minlength=clusters)
        votes[region] += (outside[labels] < CONTINUES) / len(CLUSTERS)
    for _ in range(VOTES):
        votes = part.grid.around(votes, "mean")
    # A patch of the object may look like the floor, but only the floor is joined to the surround.
    alike, backdrop = inside & (votes <= 0.5), surround
    while (grown := alike & ~backdrop & (part.grid.around(backdrop.float(), "amax") > 0)).any():
        backdrop = backdrop | grown
    return inside & ~backdrop


def moved(part: Part, shifts: Tensor) -> Part:  # [V, 3] whole voxels; zero for one that stays
    """Where voxels or vertices come to coincide, those that moved win."""
    order = shifts.any(dim=1).int().argsort(stable=True)
    positions = (part.grid.positions + shifts)[order]
    _, group = positions.unique(dim=0, return_inverse=True)
    index = torch.arange(len(order), device=order.device)
    last = index.new_zeros(int(group.max()) + 1).scatter_reduce_(0, group, index, "amax").sort().values
    grid = Grid(positions[last], part.grid.frame)
    voxel, corner = grid.owners()
    return replace(
        part, grid=grid, features=part.features[part.grid.voxels.corners[order[last][voxel], corner]]
    )
