import torch
import torch.nn.functional as F

from fastnerf.core.space import INNER, Space

TURNED = ((0.0, 1.0, 0.0), (-1.0, 0.0, 0.0), (0.0, 0.0, 1.0))
FORWARD = Space("forward", (1.0, 2.0, 3.0), TURNED, 0.5, ndc=(1.6, 2.1))


def forward_rays(count=50):
    origins = torch.tensor(FORWARD.centre) + 0.3 * torch.randn(count, 3, dtype=torch.float64)
    return origins, F.pad(0.3 * torch.randn(count, 2, dtype=torch.float64), (0, 1), value=-1)


def test_t_means_the_same_in_the_scene_and_the_model_far_from_the_origin():
    space = Space(centre=(5e6, -4e6, 100.0), rotation=TURNED, scale=3.0)
    origins = torch.tensor(space.centre, dtype=torch.float64) + torch.randn(20, 3)
    directions = torch.randn(20, 3, dtype=torch.float64)
    rays = space.rays(origins, directions)
    torch.testing.assert_close(rays.origins + 2 * rays.directions, space.points(origins + 2 * directions))
    torch.testing.assert_close(rays.views, F.normalize(rays.directions))


def test_ndc_follows_the_papers_formulas():
    origins, directions = forward_rays()
    rotation = torch.tensor(TURNED, dtype=torch.float64)
    o, d = 0.5 * (origins - torch.tensor(FORWARD.centre)) @ rotation.T, directions @ rotation.T
    o = o - d * (1 + o[:, 2:]) / d[:, 2:]
    focal = torch.tensor(FORWARD.ndc, dtype=torch.float64)
    rays = FORWARD.rays(origins, directions)
    expected = torch.cat([-focal * o[:, :2] / o[:, 2:], 1 + 2 / o[:, 2:]], dim=1)
    torch.testing.assert_close(rays.origins, expected.float())
    expected = torch.cat([-focal * (d[:, :2] / d[:, 2:] - o[:, :2] / o[:, 2:]), -2 / o[:, 2:]], dim=1)
    torch.testing.assert_close(rays.directions, expected.float())
    torch.testing.assert_close(rays.views, F.normalize(d).float())


def test_ndc_depth_comes_back_in_the_scenes_units():
    origins, directions = forward_rays()
    rays, t, opacity = FORWARD.rays(origins, directions), 0.9 * torch.rand(50), 0.1 + 0.9 * torch.rand(50)
    depth = FORWARD.depth(origins, directions, opacity * t, opacity) / opacity
    surface = FORWARD.points(origins + depth[:, None] * directions)
    torch.testing.assert_close(surface, rays.origins + t[:, None] * rays.directions)


def test_a_backward_ray_misses_forward_space():
    origins, directions = forward_rays()
    first, last = FORWARD.span(FORWARD.rays(origins, -directions))
    assert (last <= first).all()


def test_span_of_a_box():
    space = Space(lower=(-1.0, -1.0, -0.5), upper=(1.0, 1.0, 0.5))
    origins = torch.tensor([[0, 0, 4.0], [0, 0, 0], [3, 0, 4], [0, 0, -4]])
    first, last = space.span(space.rays(origins, torch.tensor([0, 0, -2.0]).expand(4, 3)))
    assert (first[:2].tolist(), last[:2].tolist()) == ([1.75, 0], [2.25, 0.25])
    assert (last[2:] <= first[2:]).all()


def test_an_unbounded_span_starts_at_near_and_crosses_the_middle():
    space = Space("unbounded", scale=0.5, near=1.0)
    first, last = space.span(space.rays(torch.tensor([[4.0, 0, 0]]), torch.tensor([[-1.0, 0, 0]])))
    assert first.item() == 1
    assert last.item() >= 4 + INNER / 0.5
