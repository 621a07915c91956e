"""NeRF: the field, rendering through it, and its occupancy grid."""
