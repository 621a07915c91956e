"""What launchers need to know of the GPU."""

from functools import cache

import torch


@cache
def properties(device: torch.device) -> tuple[int, int]:
    """Compute capability (90 is Hopper) and multiprocessors. The interpreter poses as a very small Hopper."""
    if device.type != "cuda":
        return 90, 2
    found = torch.cuda.get_device_properties(device)
    return 10 * found.major + found.minor, found.multi_processor_count
