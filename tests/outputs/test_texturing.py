import numpy as np
import pytest

from fastnerf.outputs import texturing

trimesh = pytest.importorskip("trimesh")
ndimage = pytest.importorskip("scipy.ndimage")
pytest.importorskip("xatlas")


def stripes(points, _=None):
    return 128 + 100 * np.sin(points / 3)


@pytest.fixture(scope="module")
def dome():
    """Smooth enough for a few charts of thousands of triangles, which are what xatlas is slow at."""
    surface = trimesh.creation.icosphere(5, radius=40).apply_scale((1, 1, 0.3))
    source, faces, visual = texturing.baked(surface, stripes, 512)
    return surface, source, trimesh.Trimesh(surface.vertices[source], faces, visual=visual, process=False)


def test_charts_stay_small_however_large_the_mesh(dome):
    *_, textured = dome
    chart = trimesh.graph.connected_component_labels(textured.edges, len(textured.vertices))
    assert np.bincount(chart[textured.faces[:, 0]]).max() <= 1000


def test_the_pieces_join_up_into_the_same_mesh(dome):
    surface, source, textured = dome
    assert sorted(source[textured.faces].tolist()) == sorted(surface.faces.tolist())
    assert len(source) < 1.3 * len(surface.vertices)


def test_the_pieces_share_the_atlas_evenly(dome):
    *_, textured = dome
    areas = trimesh.triangles.area(np.pad(textured.visual.uv, ((0, 0), (0, 1)))[textured.faces])
    density = areas / textured.area_faces
    assert areas.sum() > 0.45 and density.max() < 3 * density.min()


def test_the_texture_is_right_on_both_sides_of_every_seam(dome):
    *_, textured = dome
    image = np.asarray(textured.visual.material.image)[::-1].astype(float)
    texels = (textured.visual.uv[:, ::-1] * image.shape[:2] - 0.5).T
    found = [ndimage.map_coordinates(x, texels, order=1, mode="grid-wrap") for x in image.transpose(2, 0, 1)]
    assert np.abs(np.transpose(found) - stripes(textured.vertices)).max() < 12
