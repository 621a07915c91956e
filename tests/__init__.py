import os

# Workers share the cores. NumPy and PyTorch read this when they are imported, which conftest.py does.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
