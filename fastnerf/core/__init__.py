"""Shared ground: errors, files, devices, processes and geometry."""
