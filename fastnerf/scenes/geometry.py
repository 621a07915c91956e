"""Choosing a scene's space from its cameras, its points and depths, and its silhouettes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from fastnerf.config import SceneConfig
from fastnerf.core.cameras import evenly_spaced
from fastnerf.core.errors import UserError
from fastnerf.core.space import INNER, Space, Vector
from fastnerf.scenes.backdrop import Backdrop
from fastnerf.scenes.capture import BLACK, WHITE, Capture, View, cameras_of
from fastnerf.scenes.images import Photo
from fastnerf.scenes.silhouettes import object_bounds
from fastnerf.scenes.strays import isolated
from fastnerf.scenes.thumbnails import Thumbnails

BLENDER_DISTANCE = 16.25**0.5  # of every camera from the origin, in NeRF's synthetic scenes
WALK_DISTANCE = 2.0  # of the median camera from the centre of an unbounded space
FORWARD_DEGREES = 35  # the most that a forward-facing camera turns from the mean; LLFF's layout gets more
LLFF_DEGREES = 50
NDC_DEGREES = 88  # NDC sends rays at 90° from the mean axis to infinity
HELD_OUT_MARGIN = 0.1  # the most that held-out views add to each side of a forward box, as a share of it
# A displayed image's right and up, in the stored one's, by EXIF orientation.
UPRIGHT = {3: ((-1, 0), (0, -1)), 6: ((0, 1), (-1, 0)), 8: ((0, -1), (1, 0))}


@dataclass(frozen=True, eq=False)
class Rig:
    """The cameras of a capture, taken together."""

    views: list[View]

    @cached_property
    def poses(self) -> np.ndarray:  # [V, 3, 4]
        return np.stack([view.pose for view in self.views])

    @property
    def positions(self) -> np.ndarray:  # [V, 3]
        return self.poses[..., 3]

    @property
    def axes(self) -> np.ndarray:  # [V, 3] the way that each camera looks
        return -self.poses[..., 2]

    @cached_property
    def spread(self) -> float:
        """The RMS distance of the cameras from their mean; 1 if they coincide, when nothing gives a scale."""
        spread = np.sqrt(self.positions.var(axis=0).sum())
        return float(spread) if spread > 1e-12 * np.abs(self.positions).max() else 1.0

    @cached_property
    def crossing(self) -> np.ndarray | None:  # [3]
        """The point nearest all optical axes, unless they are parallel."""
        near = ~isolated(self.positions)  # from afar, a slight turn would outweigh all the other cameras
        axes, positions = self.axes[near], self.positions[near]
        across = np.eye(3) - axes[:, :, None] * axes[:, None]
        if np.linalg.eigvalsh(across.mean(axis=0))[0] < 1e-3:
            return None
        mean = positions.mean(axis=0)
        return mean + np.linalg.solve(across.sum(axis=0), np.einsum("vij,vj->i", across, positions - mean))

    @cached_property
    def focus(self) -> np.ndarray | None:  # [3]
        """The point that most cameras look at, if there is one."""
        return self.crossing if self.crossing is not None and self.facing(self.crossing) > 0.6 else None

    @cached_property
    def up(self) -> np.ndarray:  # [3]
        """The direction square to the cameras' horizontals; where that is open, their mean up."""
        tags = [
            v.picture.largest.header.orientation if isinstance(v.picture, Photo) else 1 for v in self.views
        ]
        turns = np.array([UPRIGHT.get(tag, ((1, 0), (0, 1))) for tag in tags])
        rights, ups = np.einsum("vij,vkj->kvi", self.poses[..., :2], turns)
        mean = ups.mean(axis=0) + 1e-6 * ups[0]
        up = _unit(np.linalg.solve(rights.T @ rights / len(rights) + 0.01 * np.eye(3), mean))
        return up.round() + 0 if np.abs(up).max() > np.cos(np.radians(2)) else up

    def facing(self, point: np.ndarray) -> float:
        """The share of cameras that have a point within 45° of their axis."""
        return float(np.mean(self.depths(point) > 0.707 * self.distances(point) + 1e-9 * self.spread))

    def depths(self, point: np.ndarray) -> np.ndarray:  # [V]
        return ((point - self.positions) * self.axes).sum(axis=1)

    def distances(self, point: np.ndarray) -> np.ndarray:  # [V]
        return np.linalg.norm(point - self.positions, axis=1)

    def rays(self, side: int) -> tuple[torch.Tensor, torch.Tensor]:  # [V side², 3] each
        """A grid of rays over each image, out to its edges."""
        cameras = cameras_of(self.views)
        steps = torch.linspace(0, 1, side, dtype=torch.float64)
        view = torch.arange(len(cameras)).repeat_interleave(side**2)
        return cameras.rays(
            view, torch.cartesian_prod(steps, steps).repeat(len(cameras), 1) * cameras.sizes[view]
        )


def choose_space(
    capture: Capture, config: SceneConfig, backdrop: Backdrop, thumbnails: Thumbnails | None
) -> Space:
    rig = Rig(capture.splits["train"])
    box = capture.box if config.box is None else np.reshape(config.box, (2, 3))
    kind = config.space
    if config.box is not None and kind == "forward":
        raise UserError("--box cannot go with --space forward, whose detail follows the cameras' frames.")
    if kind == "auto":
        if config.box is not None and not (capture.bounded or backdrop.transparent or backdrop.colour):
            kind = "unbounded"  # photographed surroundings would be painted onto the box
        elif box is not None or capture.bounded or (backdrop.transparent and rig.focus is not None):
            kind = "bounded"
        elif faces_forward(capture):
            kind = "forward"
        else:
            kind = (
                "bounded"
                if backdrop.transparent or (backdrop.colour and rig.focus is not None)
                else "unbounded"
            )
    if kind == "bounded":
        guess = _box_of_points(capture) if box is None and rig.focus is None else box
        space = _around_focus(rig) if guess is None else _in_box(rig, guess)
        _check_hits(rig, space)
        if box is None and thumbnails and (backdrop.transparent or backdrop.colour):
            space = _enlarged(rig, space, object_bounds(thumbnails, backdrop))
    else:
        space = _forward(rig, capture) if kind == "forward" else _unbounded(rig, capture)
        if config.box is not None:
            _check_hits(rig, inner := _in_box(rig, np.reshape(config.box, (2, 3))))
            space = replace(space, centre=inner.centre, rotation=inner.rotation, scale=inner.scale)
    seen = capture.background if backdrop.transparent else (kind == "bounded" and backdrop.colour) or BLACK
    if capture.bounded and not (backdrop.transparent or backdrop.colour):
        seen = backdrop.nearest
    return replace(space, background={"auto": seen, "white": WHITE, "black": BLACK}[config.background])


def _around_focus(rig: Rig) -> Space:
    """The cube that the cameras see, with the proportions of NeRF's synthetic scenes."""
    # Parallel or diverging axes say nothing of the content; such scenes are usually made about the origin.
    centre = np.zeros(3) if rig.focus is None else rig.focus
    distances = rig.distances(centre)
    half_angle = np.median(
        [np.arctan(max(np.divide(view.size, view.intrinsics[:2])) / 2) for view in rig.views]
    )
    # Whatever the lens, the sphere in view fits the cube and nearly fills it.
    distance = np.clip(BLENDER_DISTANCE, 1.1 / np.sin(half_angle), INNER / np.sin(half_angle))
    scale = distance / (np.median(distances) or 1)
    if np.abs(distances - BLENDER_DISTANCE).max() + np.abs(centre).max() + abs(scale - 1) < 0.05:
        return Space(up=_vector(rig.up))
    near = max(distances.min() * scale - (BLENDER_DISTANCE - 2), 0.05)
    far = distances.max() * scale + (6 - BLENDER_DISTANCE)
    return Space(
        centre=_vector(centre),
        scale=float(scale),
        near=float(near / scale),
        far=float(far / scale),
        up=_vector(rig.up),
    )


def _box_of_points(capture: Capture) -> np.ndarray | None:
    if capture.points is None:
        return None
    box = np.percentile(capture.points, [2, 98], axis=0)
    return box + np.array([[-1], [1]]) * (0.25 if capture.sampled else 0.1) * np.ptp(box, axis=0).max()


def _enlarged(rig: Rig, space: Space, content: np.ndarray | None) -> Space:
    """The space, with room to spare on each side where the content's box [2, 3] reaches its own."""
    if content is None:
        return space
    box, outward = space.to_scene([space.lower, space.upper]), np.array([[-1], [1]])
    reached = (content - box) * outward > 0
    roomy = content + 0.1 * outward * np.ptp(content, axis=0).max()
    return _in_box(rig, np.where(reached, roomy, box)) if reached.any() else space


def _in_box(rig: Rig, box: np.ndarray) -> Space:
    centre, half = box.mean(axis=0), (box[1] - box[0]) / 2
    scale = INNER / half.max()
    reach = np.abs(rig.axes) @ half  # of the box along each axis
    near = max((rig.depths(centre) - reach).min(), 0.05 / scale)
    return Space(
        centre=_vector(centre),
        scale=float(scale),
        lower=_vector(-half * scale),
        upper=_vector(half * scale),
        near=float(near),
        far=float((rig.depths(centre) + reach).max()),
        up=_vector(rig.up),
    )


def _check_hits(rig: Rig, space: Space) -> None:
    sample = Rig([rig.views[index] for index in evenly_spaced(len(rig.views), 100)])
    first, last = space.span(space.rays(*sample.rays(17)))
    hits = (last > first).view(len(sample.views), -1)
    if hits.any(dim=1).float().mean() >= 0.25:
        return
    box = np.array([space.lower, space.upper]) / space.scale + space.centre
    backwards = np.mean(rig.depths(np.array(space.centre)) < 0) > 0.5
    raise UserError(
        f"Only {hits.float().mean():.1%} of rays hit the box {_span(box)}, from cameras that lie in "
        f"{_span(rig.positions)}. "
        + (
            "The cameras face away from it: their y and z axes are probably negated (OpenCV for OpenGL). "
            if backwards
            else "The poses may have swapped axes, or be world-to-camera. "
        )
        + "Correct the poses, or give the content's bounds with --box."
    )


def _mean_frame(rig: Rig) -> np.ndarray:  # [3, 3] rows: the mean camera's right, up and backward
    z = _unit(rig.poses[..., 2].sum(axis=0))
    x = _unit(np.cross(rig.poses[..., 1].sum(axis=0), z))
    return np.stack([x, np.cross(z, x), z])


def _turns(rig: Rig) -> tuple[np.ndarray, np.ndarray]:  # [V] each
    """Degrees from the mean axis to each camera's axis, and to its outermost ray."""
    backward = _mean_frame(rig)[2]
    edges = -_unit(rig.rays(3)[1].numpy()) @ backward
    cosines = np.stack([-rig.axes @ backward, edges.reshape(len(rig.views), -1).min(axis=1)])
    axes, outermost = np.degrees(np.arccos(cosines.clip(-1, 1)))
    return axes, outermost


def _nearest(rig: Rig, capture: Capture) -> float:
    """The depth of the nearest content in a forward-facing capture."""
    known = np.inf if capture.depths is None else float(capture.depths[:, 0].min())
    if capture.depths is not None and not capture.sampled:
        return known
    # People move a camera by a fraction of its distance from the subject, and aim it at the subject.
    aimed = np.inf if rig.focus is None else 0.5 * float(np.median(rig.depths(rig.focus)))
    guess = min(3 * rig.spread, aimed)
    # Where the pictures disprove that, leave room for what stands out of the ground and was not sampled.
    return guess if 0.9 * guess < known else 0.6 * known


def faces_forward(capture: Capture) -> bool:
    rig = Rig(capture.splits["train"])
    axes, outermost = _turns(rig)
    if axes.max() > (LLFF_DEGREES if capture.layout == "llff" else FORWARD_DEGREES) or outermost.max() > 80:
        return False
    # A walk down a corridor or a survey from the air also looks one way, but no single frustum holds it.
    offsets = np.abs((rig.positions - rig.positions.mean(axis=0)) @ _mean_frame(rig).T) / _nearest(
        rig, capture
    )
    if capture.depths is None:
        return bool(offsets[:, 2].max() <= offsets[:, :2].max())
    return bool(offsets[:, 2].max() < 0.7 and offsets.max() < 3)


def _forward(rig: Rig, capture: Capture) -> Space:
    """LLFF's normalisation, which puts the nearest content at depth 4/3."""
    axes, outermost = _turns(rig)
    if outermost.max() > NDC_DEGREES:
        worst = int(outermost.argmax())
        raise UserError(
            f"This capture is not forward-facing: the camera of {rig.views[worst].name} looks "
            f"{axes[worst]:.0f}° from the mean direction, and its edge {outermost[worst]:.0f}°. NDC needs "
            f"every ray within {NDC_DEGREES}°. Use --space unbounded or --space bounded."
        )
    near = _nearest(rig, capture)
    frame = _mean_frame(rig)
    focal = np.median([2 * np.divide(view.intrinsics[:2], view.size) for view in rig.views], axis=0)
    space = Space(
        kind="forward",
        centre=_vector(rig.positions.mean(axis=0)),
        rotation=_rows(frame),
        scale=1 / (0.75 * near),
        near=near,
        far=100 * near if capture.depths is None else float(capture.depths[:, 1].max()),
        ndc=(float(focal[0]), float(focal[1])),
        up=_vector(frame[1]),
    )
    trained = _reach(space, rig)
    every = _reach(space, Rig([view for views in capture.splits.values() for view in views]))
    # A held-out camera that looks elsewhere would leave few of a grid's cells to what was photographed.
    spare = HELD_OUT_MARGIN * np.ptp(trained, axis=0)
    lower, upper = every.clip(trained[0] - spare, trained[1] + spare)
    return replace(space, lower=_vector(lower), upper=_vector(upper))


def _reach(space: Space, rig: Rig) -> np.ndarray:  # [2, 3]
    """The box around the cameras' rays, in NDC."""
    rays = space.rays(*rig.rays(3))
    ahead = rays.views[:, 2] < 0
    ends = torch.cat([rays.origins[ahead], (rays.origins + rays.directions)[ahead]])
    return torch.stack(ends.aminmax(dim=0)).numpy()


def _unbounded(rig: Rig, capture: Capture) -> Space:
    focus = rig.focus
    if focus is not None and capture.depths is not None:
        nearest, farthest = np.median(capture.depths, axis=0)
        if not nearest / 2 < np.median(rig.depths(focus)) < farthest:
            focus = None  # the axes cross by chance, away from the content
    if focus is not None:
        centre = focus
        distance = float(np.median(rig.distances(centre)))
    else:
        # Inside a room or along a street, the subject is all that lies around the cameras.
        around = rig.positions if capture.points is None else capture.points
        centre = np.median(around, axis=0)
        extent = (
            3 * rig.spread
            if capture.points is None
            else np.percentile(np.linalg.norm(around - centre, axis=1), 80)
        )
        distance = max(float(np.median(rig.distances(centre))), float(extent) * WALK_DISTANCE / INNER)
    near = 0.03 * distance if focus is None else 0.25 * float(np.percentile(rig.distances(centre), 5))
    if capture.depths is not None:
        known = 0.75 * float(np.percentile(capture.depths[:, 0], 5))
        near = min(known, near if capture.sampled else 0.5 * distance)
    x = _unit(np.cross(np.eye(3)[1 if abs(rig.up[1]) < 0.9 else 2], rig.up))
    return Space(
        kind="unbounded",
        centre=_vector(centre),
        rotation=_rows(np.stack([x, np.cross(rig.up, x), rig.up])),
        scale=WALK_DISTANCE / distance,
        lower=(-2 * INNER,) * 3,
        upper=(2 * INNER,) * 3,
        near=near,
        far=4 * distance
        if capture.depths is None or capture.sampled
        else max(float(np.percentile(capture.depths[:, 1], 95)), 2 * distance),
        up=_vector(rig.up),
    )


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-30)


def _vector(values: np.ndarray) -> Vector:
    return float(values[0]), float(values[1]), float(values[2])


def _rows(matrix: np.ndarray) -> tuple[Vector, Vector, Vector]:
    return _vector(matrix[0]), _vector(matrix[1]), _vector(matrix[2])


def _span(points: np.ndarray) -> str:
    return " × ".join(f"[{low:.4g}, {high:.4g}]" for low, high in zip(points.min(axis=0), points.max(axis=0)))
