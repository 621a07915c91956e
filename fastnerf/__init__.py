"""Train NeRF and DIVeR radiance fields through fused Triton kernels."""
