"""The built-in scene's ray tracer: a ball and a tiled block on a round table, before a pane of amber glass.

Vectors are float32 columns, [3, R], so that every operation runs along contiguous rays.
"""

import numpy as np


def _column(*values: float) -> np.ndarray:
    return np.array(values, dtype=np.float32)[:, None]


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


FLOOR, UNDERSIDE, TABLE_RADIUS = -0.4, -0.54, 1.2
BALL, BALL_RADIUS = _column(-0.52, -0.15, FLOOR + 0.42), 0.42
BLOCK, BLOCK_HALF = _column(0.52, -0.15, FLOOR + 0.36), _column(0.3, 0.3, 0.36)
BLOCK_AXES = np.array([[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]], dtype=np.float32)
PANE, PANE_RADIUS = _column(0, 0.62, FLOOR + 0.52), 0.62  # an upright disc, cut off by the table
SUN = _column(-0.48, -0.36, 0.8)
AMBER, BRASS, CREAM = _column(1, 0.66, 0.16), _column(0.72, 0.5, 0.18), _column(0.98, 0.94, 0.84)
CORAL, TEAL, NAVY = _column(0.9, 0.22, 0.17), _column(0.05, 0.6, 0.62), _column(0.13, 0.2, 0.36)
SAND, SLATE = _column(0.93, 0.88, 0.78), _column(0.6, 0.67, 0.74)


def trace(origin: np.ndarray, directions: np.ndarray) -> np.ndarray:  # [3, 1] and [3, R] -> [4, R]
    """Premultiplied colour and alpha along rays from one point above the table."""
    directions = directions / np.sqrt(_dot(directions, directions))
    directions = np.where(directions == 0, np.float32(1e-12), directions)
    spans = [shape(origin, directions) for shape in (_table, _ball, _block)]
    entries = [np.where((first < last) & (first > 0), first, np.float32(np.inf)) for first, last in spans]
    depth = np.minimum.reduce(entries)
    result = np.zeros((4, len(depth)), dtype=np.float32)
    for entry, surface in zip(entries, (_table_surface, _ball_surface, _block_surface)):
        hit = np.flatnonzero((entry == depth) & (depth < np.inf))
        towards = directions.take(hit, axis=1)
        points = origin + depth[hit] * towards
        result[:3, hit] = _shade(points, towards, *surface(points))
        result[3, hit] = 1
    t, radius = _pane(origin, directions)
    hit = np.flatnonzero((radius < 1) & (t < depth))
    rim = radius[hit] > 0.92
    alpha = np.where(rim, np.float32(1), np.float32(0.42))
    result[:, hit] = result[:, hit] * (1 - alpha) + np.vstack([np.where(rim, BRASS, AMBER) * alpha, alpha])
    return result


def _sphere(offset: np.ndarray, directions: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Where lines enter and leave a sphere about the origin; a miss enters and leaves at once."""
    length = _dot(directions, directions)
    middle = -_dot(offset, directions) / length
    half = np.sqrt(np.maximum(middle**2 - (_dot(offset, offset) - radius**2) / length, 0))
    return middle - half, middle + half


def _ball(origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _sphere(origins - BALL, directions, BALL_RADIUS)


def _block(origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inverse = 1 / (BLOCK_AXES @ directions + 1e-12)
    middle, half = -(BLOCK_AXES @ (origins - BLOCK)) * inverse, BLOCK_HALF * np.abs(inverse)
    return (middle - half).max(axis=0), (middle + half).min(axis=0)


def _table(origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    flat = _column(1, 1, 0)
    first, last = _sphere(origins * flat, directions * flat, TABLE_RADIUS)
    top, bottom = ((height - origins[2]) / directions[2] for height in (FLOOR, UNDERSIDE))
    return np.maximum(first, np.minimum(top, bottom)), np.minimum(last, np.maximum(top, bottom))


def _pane(origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where rays meet the pane's plane, and how far from its centre in radii; 2 stands for no pane there."""
    t = ((PANE[1] - origins[1]) / directions[1]).clip(-100, 100)
    x, z = origins[0] + t * directions[0], origins[2] + t * directions[2]
    radius = np.sqrt((x - PANE[0]) ** 2 + (z - PANE[2]) ** 2) / PANE_RADIUS
    return t, np.where((t > 0) & (z > FLOOR), radius, np.float32(2))


def _mix(a: np.ndarray, b: np.ndarray, edge: np.ndarray) -> np.ndarray:
    """`a` where `edge` is below -0.5, `b` where it is above 0.5, and a ramp between."""
    return a + (b - a) * (edge + 0.5).clip(0, 1)


def _table_surface(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    x, y, z = points
    radius = np.sqrt(x * x + y * y)
    tiles = _mix(SAND, SLATE, 2.5 * np.sin(6 * (x + y)) * np.sin(6 * (x - y)))
    colour = _mix(tiles, NAVY, 40 * (radius - 1.09))
    for centre, reach in ((BALL, 0.36), (BLOCK, 0.44)):  # less of the sky shows beside an object
        colour *= 1 - 0.5 * np.exp(-((((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / reach**2) ** 2))
    return (
        colour,
        np.where(z > FLOOR - 1e-4, _column(0, 0, 1), points * _column(1, 1, 0) / TABLE_RADIUS),
        0.05,
    )


def _ball_surface(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    normals = (points - BALL) / BALL_RADIUS
    return (
        _mix(CORAL, CREAM, 2.5 * (np.sin(9 * _dot(normals, _column(0.5, -0.2, 0.84))) - 0.45)),
        normals,
        0.7,
    )


def _block_surface(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    local = BLOCK_AXES @ (points - BLOCK) / BLOCK_HALF
    normals = local**2
    normals = local * (normals**2) ** 2  # leans outwards near the edges, which makes them look rounded
    normals /= np.sqrt(_dot(normals, normals))
    spot = np.sqrt(np.maximum(_dot(local, local) - 1, 0))  # distance from the middle of a face
    return _mix(TEAL, CREAM, 12 * (0.13 - np.abs(spot - 0.48))), BLOCK_AXES.T @ normals, 0.35


def _shade(
    points: np.ndarray, towards: np.ndarray, colour: np.ndarray, normals: np.ndarray, gloss: float
) -> np.ndarray:
    light = np.maximum(_dot(normals, SUN), 0)
    for shape in (_ball, _block):  # a shadow deepens with the length of the chord, which softens its edge
        first, last = shape(points, SUN)
        light *= 1 - (3 * (last - np.maximum(first, 0))).clip(0, 1)
    tinted = light * _mix(AMBER * 0.85, np.ones_like(AMBER), 12 * (_pane(points, SUN)[1] - 1))
    facing = -_dot(normals, towards)
    highlight = np.exp(14 * (_dot(towards + 2 * facing * normals, SUN) - 1)) * np.minimum(4 * light, 1)
    sheen = 0.35 * (1 - facing.clip(0, 1)) ** 3
    return (colour * (0.52 + 0.1 * normals[2] + 0.5 * tinted) + gloss * (highlight + sheen)).clip(0, 1)
