"""The paper's two ways of placing samples along rays (NeRF, sections 4 and 5.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.nerf.render_torch import Samples


def midpoints(t: Tensor) -> Tensor:
    return (t[:, 1:] + t[:, :-1]) / 2


def between(samples: Samples, first: Tensor, last: Tensor) -> Samples:  # [R] each
    """The samples, with no effect from those outside a span of `t`."""
    t, slot = samples.t, torch.arange(samples.t.shape[1], device=samples.t.device)
    count = ((t < last[:, None]) & (slot < samples.counts[:, None])).sum(dim=1, dtype=torch.int32)
    inside = (t >= first[:, None]) & (t < last[:, None])
    return samples._replace(delta=samples.delta.where(inside, 0), counts=count)


def stratify(t: Tensor, u: Tensor) -> Tensor:  # [R, S] each; u in [0, 1)
    """Move each depth to somewhere between the midpoints to its neighbours."""
    edges = torch.cat([t[:, :1], midpoints(t), t[:, -1:]], dim=1)
    return torch.lerp(edges[:, :-1], edges[:, 1:], u)


def resample(t: Tensor, weights: Tensor, u: Tensor) -> Tensor:  # [R, S], [R, S], [R, U] in [0, 1] -> [R, U]
    """Invert the piecewise-constant distribution that the inner weights put between the midpoints."""
    edges, mass = midpoints(t), weights[:, 1:-1] + 1e-5  # an empty ray is sampled evenly
    cdf = F.pad((mass / mass.sum(dim=1, keepdim=True)).cumsum(dim=1), (1, 0))
    found = torch.searchsorted(cdf, u.contiguous(), right=True)
    below, above = (found - 1).clamp(min=0), found.clamp(max=cdf.shape[1] - 1)
    start, width = cdf.gather(1, below), cdf.gather(1, above) - cdf.gather(1, below)
    # As in the release, a bin of almost no mass gives its lower edge.
    share = (u - start) / torch.where(width < 1e-5, 1, width)
    return edges.gather(1, below) + share * (edges.gather(1, above) - edges.gather(1, below))
