"""DIVeR: traversal, the decoder, and rendering through both."""
