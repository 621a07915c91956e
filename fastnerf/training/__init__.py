"""From a scene to a trained run: the loop, and what surrounds it."""
