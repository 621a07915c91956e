"""NeRF and DIVeR, behind one interface."""
