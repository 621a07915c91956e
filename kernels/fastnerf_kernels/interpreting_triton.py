"""What Triton's interpreter needs in order to run the kernels."""

import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret

if INTERPRETED:

    def loop_bound(count: tl.tensor) -> int:
        """Triton 3.6's interpreter cannot make a `range` from a tensor, and `while` is never pipelined."""
        return count.handle.data.item()

else:

    @triton.jit
    def loop_bound(count: tl.tensor) -> tl.tensor:
        return count
