import pytest
import torch

from fastnerf.core.cameras import Cameras, Lens, evenly_spaced

LENSES = {
    "phone": Lens(k1=0.06, k2=-0.08, p1=-0.001, p2=0.002),
    "barrel": Lens(k1=-0.28, k2=0.09, k3=-0.01, p1=0.002),
    "pincushion": Lens(k1=0.3, k2=0.1, k3=0.02, k4=0.01),
    "rational": Lens(k1=2.1, k2=0.6, k3=0.01, d1=2.4, d2=1.2, d3=0.1, p2=0.001),
    "fisheye": Lens(k1=0.05, k2=-0.02, k3=0.004, k4=-0.001, fisheye=1),
    "none": Lens(),
}


def cameras(lenses, focal=1000.0):
    count = len(lenses)
    return Cameras(
        torch.eye(4, dtype=torch.float64)[:3].expand(count, 3, 4),
        torch.tensor([focal, focal, 960, 540], dtype=torch.float64).expand(count, 4),
        torch.tensor([1920, 1080]).expand(count, 2),
        torch.tensor(lenses, dtype=torch.float64),
    )


def project(x, y, lens):
    """The forward model, from ideal coordinates to pixels."""
    if lens.fisheye:
        radius = torch.hypot(x, y)
        x, y = x * radius.atan() / radius, y * radius.atan() / radius
    s = x * x + y * y
    gain = (1 + lens.k1 * s + lens.k2 * s**2 + lens.k3 * s**3 + lens.k4 * s**4) / (
        1 + lens.d1 * s + lens.d2 * s**2 + lens.d3 * s**3
    )
    u = x * gain + 2 * lens.p1 * x * y + lens.p2 * (s + 2 * x * x)
    v = y * gain + 2 * lens.p2 * x * y + lens.p1 * (s + 2 * y * y)
    return torch.stack([1000 * u + 960, 1000 * v + 540], dim=1)


@pytest.mark.parametrize("name", LENSES)
def test_rays_invert_distortion_to_a_thousandth_of_a_pixel(name):
    x, y = (torch.rand(2, 500, dtype=torch.float64) * 2 - 1) * torch.tensor([[0.96], [0.54]])
    rig, view = cameras(list(LENSES.values())), torch.tensor([list(LENSES).index(name)])
    for index in (view, view.expand(500)):
        directions = rig.rays(index, project(x, y, LENSES[name]))[1]
        torch.testing.assert_close(
            directions, torch.stack([x, -y, -torch.ones_like(x)], dim=1), atol=1e-6, rtol=0
        )


def test_a_fisheye_sees_along_its_axis_and_behind_itself():
    angles = torch.tensor([0, 1, 1.5, 1.8], dtype=torch.float64)
    xy = torch.stack([960 + 500 * angles, torch.full_like(angles, 540)], dim=1)
    directions = cameras([Lens(fisheye=1)], focal=500).rays(torch.tensor([0]), xy)[1]
    torch.testing.assert_close(torch.atan2(directions[:, 0], -directions[:, 2]), angles)


def test_rays_stay_finite_where_a_lens_folds_over():
    xy = torch.rand(2000, 2) * torch.tensor([1920, 1080])
    assert cameras([Lens(k1=-2, d1=-1)]).rays(torch.tensor([0]), xy)[1].isfinite().all()


def test_rays_read_no_value_on_the_host():
    meta = torch.device("meta")  # has no values to read
    view, xy = torch.zeros(7, dtype=torch.int64, device=meta), torch.zeros(7, 2, device=meta)
    assert cameras([LENSES["phone"]]).to(meta).rays(view, xy)[1].shape == (7, 3)


def test_resizing_keeps_the_field_of_view():
    full, view = cameras([LENSES["barrel"]]), torch.tensor([0])
    small = full.resized(torch.tensor([100, 57]))
    torch.testing.assert_close(small.rays(view, small.sizes.double()), full.rays(view, full.sizes.double()))


def test_evenly_spaced():
    assert evenly_spaced(10, 3) == [0, 3, 6]
    assert evenly_spaced(2, 5) == evenly_spaced(2, None) == [0, 1]
