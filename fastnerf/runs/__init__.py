"""A trained scene, and the folder that stores it."""
