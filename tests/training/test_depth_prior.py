"""Known depths: from files and points to where rays should stop, and what training makes of that."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastnerf
from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.errors import UserError
from fastnerf.runs import format as runs
from fastnerf.scenes import keypoints
from fastnerf.scenes.capture import cameras_of
from fastnerf.training.batches import Batches
from fastnerf.training.depth_prior import DepthPrior
from fastnerf_kernels.loss_torch import misplacement
from tests.scenes.studio import Studio, dome, facade
from tests.scenes.writers import Shoot, assert_names, edit, save
from tests.training.test_step import CPU, RECIPE, trainer

STUDIO, POSES = Studio(), facade(9)


@pytest.fixture(autouse=True)
def notes_reach_caplog(caplog):
    caplog.set_level(logging.INFO, "fastnerf")


def true_depth(pose):  # [H W]
    return 1 / (1 / STUDIO.depth(pose).clip(min=1e-9)).reshape(54, 2, 72, 2).mean(axis=(1, 3)).ravel()


def millimetres(depth):
    return (1000 * depth).clip(0, 65535).round().astype(np.uint16)


def mapped(root, encode=millimetres, suffix="png", studio=STUDIO, poses=POSES):
    """A scene with a depth map for each frame."""
    studio.write(root, poses)
    for index, pose in enumerate(poses):
        path, values = root / f"images/{index:02} depth.{suffix}", encode(studio.depth(pose))
        np.save(path, values) if suffix == "npy" else save(path, values)

    def listed(document):
        for index, frame in enumerate(document["frames"]):
            frame["depth_file_path"] = f".\\images\\{index:02} depth.{suffix}"

    edit(root / "transforms.json", listed)
    return root


def prior_of(root, **settings):
    config = Config(**settings)
    return DepthPrior.of(fastnerf.load_scene(root, config), config, CPU.device)


def share_right(root, within, **settings):
    """The share of training rays that have a target, and of those that are right."""
    scene = fastnerf.load_scene(root, Config(**settings))
    split, prior = scene.splits["train"], prior_of(root, **settings)
    known, errors = [], []
    for index, view in enumerate(split.views):
        aimed, truth = split.cameras.pixel_rays(index), true_depth(view.pose)
        places = (torch.cartesian_prod(torch.arange(54), torch.arange(72)).flip(1) + 0.5) / torch.tensor(
            view.size
        )
        ones = torch.ones(len(places))
        stops = prior.stops(torch.tensor(index), places, aimed, scene.space.rays(*aimed), ones)
        assert stops.isfinite().all()
        known.append(stops[:, 3].numpy() > 0)
        errors.append(truth / scene.space.depth(*aimed, stops[:, 0], ones).numpy() - 1)
    return np.mean(known), np.mean(np.abs(errors)[np.array(known)] < within)


@pytest.mark.parametrize("space", ["bounded", "forward", "unbounded"])
def test_a_target_is_the_true_depth_in_every_space(tmp_path, space):
    known, right = share_right(mapped(tmp_path), 0.03, space=space)
    assert right > 0.93
    assert 0.2 < known < 0.8 if space == "bounded" else known > 0.8  # the ground runs out of the box


@pytest.mark.parametrize("space", ["forward", "unbounded"])
def test_the_tolerance_is_the_error_in_inverse_depth(tmp_path, space):
    scene = fastnerf.load_scene(mapped(tmp_path), Config(space=space))
    aimed, one = (
        scene.splits["train"].cameras.rays(torch.tensor([0]), torch.tensor([[9.0, 40]])),
        torch.ones(1),
    )

    def stops(inverse):
        prior = DepthPrior(torch.tensor([inverse, 0.01]).view(1, 1, 1, 2), scene.space)
        return prior.stops(torch.tensor([0]), torch.zeros(1, 2), aimed, scene.space.rays(*aimed), one)

    for inverse in (0.2, 0.21, 0.17):
        loss = misplacement(0.5 * stops(inverse)[:, 0], 0.5 * one, stops(0.2))
        assert float(loss) == pytest.approx(0.5 * np.log1p(((inverse - 0.2) / 0.01) ** 2), abs=0.01)


def holes(value):
    return lambda depth: np.where(np.indices(depth.shape)[1] < 36, value, millimetres(depth))


@pytest.mark.parametrize(
    ("encode", "suffix"),
    [
        (lambda depth: millimetres(depth)[1::3, 1::3], "png"),
        (lambda depth: millimetres(depth).repeat(3, axis=0).repeat(4, axis=1), "png"),
        (lambda depth: (1000 * depth).astype(np.float32), "tiff"),
        (lambda depth: 1000 * depth[..., None], "npy"),
        (lambda depth: depth.astype(">f2"), "npy"),  # metres
        (lambda depth: millimetres(depth / 4), "png"),  # poses in other units
    ],
)
def test_maps_are_read_as_people_save_them(tmp_path, encode, suffix):
    known, right = share_right(mapped(tmp_path, encode, suffix), 0.08)
    assert known > 0.8 and right > 0.9


@pytest.mark.parametrize("value", [0, 65535, -1.0, np.nan, np.inf])
def test_unknown_depths_have_no_target(tmp_path, value):
    maps = prior_of(mapped(tmp_path, holes(value), "npy"), check_cameras=False).maps
    assert not maps[:, :, :64].any() and maps[:, 128:, 64:].all()


@pytest.mark.parametrize(
    ("encode", "suffix", "words"),
    [
        (lambda depth: (20 * depth).astype(np.uint8), "png", ["uint8", "16-bit", "--depth-prior photos"]),
        (lambda depth: np.dstack([depth] * 3), "npy", ["(108, 144, 3)", "one channel"]),
        (lambda depth: np.array([{}]), "npy", ["Cannot read", "--depth-prior photos"]),
        (lambda depth: millimetres(depth).T, "png", ["108×144", "72×54"]),
    ],
)
def test_an_unusable_map_is_refused_by_name(tmp_path, encode, suffix, words):
    with pytest.raises(UserError) as caught:
        prior_of(mapped(tmp_path, encode, suffix), check_cameras=False)
    assert_names(str(caught.value), f"01 depth.{suffix}", *words)
    assert prior_of(tmp_path, depth_prior="photos", check_cameras=False) is None


def test_maps_that_contradict_the_photos_give_way_to_them(tmp_path, caplog):
    disparity = mapped(tmp_path, lambda depth: millimetres(100 / depth.clip(min=1) ** 2))
    assert torch.equal(prior_of(disparity).maps, prior_of(disparity, depth_prior="photos").maps)
    assert "Not using the depth maps" in caplog.text


@pytest.mark.parametrize("space", ["bounded", "forward", "unbounded"])
def test_maps_in_metres_that_nothing_can_rescale_are_not_used(tmp_path, caplog, space):
    assert prior_of(mapped(tmp_path, np.float32, "npy"), check_cameras=False, space=space) is None
    assert_names(caplog.text, "Not using the depth maps", "millimetres")
    assert prior_of(mapped(tmp_path), check_cameras=False, space=space)


def test_arrays_of_depths_give_what_their_files_give(tmp_path):
    config = Config(check_cameras=False)
    (mapped(tmp_path, lambda depth: 1000 * depth, "npy") / "images/02 depth.npy").unlink()
    depths = [None if i == 2 else torch.tensor(STUDIO.depth(pose))[..., None] for i, pose in enumerate(POSES)]
    focal = fastnerf.load_scene(tmp_path, config).splits["train"].views[0].intrinsics
    images = [STUDIO.photograph(pose) for pose in POSES]
    scene = fastnerf.scene_from_arrays(images, POSES, focal, depths=depths, check_cameras=False)
    depths[1].zero_()
    found, stored = DepthPrior.of(scene, config, CPU.device), prior_of(tmp_path, check_cameras=False)
    torch.testing.assert_close(found.maps, stored.maps, atol=2e-4, rtol=1e-3)


def test_a_missing_map_leaves_its_view_unknown(tmp_path, caplog):
    (mapped(tmp_path) / "images/02 depth.png").unlink()
    assert prior_of(tmp_path).maps.flatten(1).any(dim=1).tolist() == [True, False] + [True] * 5
    assert_names(caplog.text, "Skipping 1 depth maps", "02 depth.png")


def test_the_photos_alone_give_rough_depths(tmp_path):
    known, right = share_right(STUDIO.write(tmp_path, POSES), 0.25)
    assert known > 0.9 and right > 0.6


@pytest.mark.parametrize("depth_prior", ["auto", "photos"])
def test_held_out_files_change_nothing(tmp_path, depth_prior):
    before = prior_of(mapped(tmp_path), depth_prior=depth_prior, space="unbounded").maps
    for index in (0, 8):
        (tmp_path / f"images/{index:02} depth.png").write_bytes(b"")
        save(tmp_path / f"images/{index:02}.png", Studio("chequered").photograph(POSES[index]))
    assert torch.equal(prior_of(tmp_path, depth_prior=depth_prior, space="unbounded").maps, before)


@pytest.mark.parametrize("binary", [False, True])
def test_colmaps_points_are_placed_by_the_training_views_alone(tmp_path, binary, monkeypatch):
    """The model's own positions are unrelated to these, as are the held-out views' keypoints."""
    monkeypatch.setattr(keypoints, "CELLS", 4000)  # no two share one
    shoot, points = Shoot(), np.random.default_rng(1).uniform(-0.5, 0.5, (40, 3))
    model = shoot.colmap(tmp_path) / "sparse/0"
    lines, truth = (model / "images.txt").read_text().splitlines(), []
    for index in range(1, 8):
        x, y, z = ((points - shoot.poses[index][:3, 3]) @ shoot.poses[index][:3, :3]).T
        truth.append(np.stack([0.5 - 44 / 32 * x / z, 0.5 + 44 / 24 * y / z, -1 / z], axis=1))
        lines[2 * index + 1] = " ".join(f"{32 * u} {24 * v} {key}" for key, (u, v, _) in enumerate(truth[-1]))
    (model / "images.txt").write_text("\n".join(lines) + "\n")
    if binary:
        pytest.importorskip("pycolmap").Reconstruction(model).write_binary(model)
    views = fastnerf.load_scene(tmp_path).splits["train"].views
    np.testing.assert_allclose(list(keypoints.triangulated(views).values()), truth, atol=1e-5)
    assert keypoints.triangulated(views[:1]) == {}


def test_a_plane_is_filled_in_despite_false_matches(tmp_path):
    view = fastnerf.load_scene(Shoot(backdrop=(9, 9, 9)).ngp(tmp_path)).splits["train"].views[0]
    places = torch.rand(200, 2, generator=torch.Generator().manual_seed(0))
    inverse = (1 + places[:, 1]) * torch.where(torch.arange(200) % 20 == 0, 3, 1)
    guess, error = keypoints.filled(torch.column_stack([places, inverse]), view).unbind(dim=2)
    truth = 1 + (torch.arange(64)[:, None] + 0.5) / 64
    assert ((guess - truth).abs() < 3 * error).float().mean() > 0.95 and error.median() < 0.04


def test_a_view_borrows_points_where_it_has_none():
    poses = dome(9)
    views = fastnerf.scene_from_arrays([np.zeros((64, 64, 3), np.uint8)] * 9, poses, 64).splits["train"].views

    def on_ground(view, places):
        origins, directions = cameras_of(views).rays(torch.tensor([view]), 64 * places)
        return torch.column_stack([places, -directions[:, 2] / origins[:, 2]]).float()

    spread, corner = on_ground(5, torch.rand(400, 2)), on_ground(6, 0.5 + torch.rand(12, 2) / 10)
    own, borrowed = keypoints.shared({5: spread[spread[:, 2] > 0], 6: corner}, views)[6].tensor_split([12])
    assert own.equal(corner) and len(borrowed) > 100
    assert torch.cdist(borrowed[:, :2], own[:, :2]).min() > keypoints.GAP
    torch.testing.assert_close(borrowed, on_ground(6, borrowed[:, :2]), atol=1e-4, rtol=1e-3)


def test_a_crowd_of_points_does_not_pull_a_bare_wall_forward():
    view = (
        fastnerf.scene_from_arrays([np.zeros((64, 64, 3), np.uint8)] * 9, dome(9), 64)
        .splits["train"]
        .views[0]
    )
    wall = torch.cartesian_prod(*[torch.linspace(0, 1, 4)] * 2, torch.tensor([0.2]))

    def beside(count):
        crowd = torch.column_stack([0.47 + 0.06 * torch.rand(count, 2), torch.ones(count)])
        return keypoints.filled(torch.cat([wall, crowd]), view)[32, 12, 0].item()

    assert beside(500) == pytest.approx(beside(10), abs=0.03)


def test_points_around_a_cut_out_object_do_not_place_it():
    image = np.zeros((64, 64, 4), np.uint8)
    image[16:48, 16:48, 3] = 255
    view = fastnerf.scene_from_arrays([image] * 9, dome(9), 64).splits["train"].views[0]
    places = torch.rand(200, 2, generator=torch.Generator().manual_seed(0))
    inside = ((places - 0.5).abs() < 0.25).all(dim=1)
    points = torch.column_stack([places, torch.where(inside, 1, 0.2)])
    assert keypoints.filled(points, view)[16:48, 16:48, 0].min() > 0.95
    assert not keypoints.filled(points[~inside], view).any()


def test_without_depths_a_batch_has_no_targets(scene, tmp_path):
    assert trainer(fastnerf.load_scene(scene), steps=1, batch_rays=8).batches.draw().targets.stops is None
    scene = fastnerf.load_scene(mapped(tmp_path))
    for settings in ({"recipe": "paper"}, {"depth_prior": "none"}):
        assert trainer(scene, steps=1, batch_rays=8, **settings).batches.draw().targets.stops is None


def test_the_weight_fades_to_a_floor_that_is_higher_for_depth_maps(tmp_path):
    scene = fastnerf.load_scene(mapped(tmp_path))
    for depth_prior, trust in (("auto", 3), ("photos", 1)):
        batches = Batches(scene, 64, RECIPE, CPU.device, prior_of(tmp_path, depth_prior=depth_prior))
        weights = [
            float(batches.draw(step=step).targets.stops[:, 3].max()) / trust for step in (0, 100, 10**6)
        ]
        assert weights == pytest.approx([4e-3, 2e-3, RECIPE.least_depth], rel=1e-3)


def test_photographed_surroundings_must_be_opaque(tmp_path):
    scene = fastnerf.load_scene(STUDIO.write(tmp_path, POSES))
    assert (
        not scene.has_alpha and Batches(scene, 99, RECIPE, CPU.device).draw().targets.background.std() > 0.2
    )


def test_depth_maps_place_what_the_photos_cannot(tmp_path):
    """Everything has one colour."""
    poses, errors = dome(9), []
    mapped(tmp_path, poses=poses)
    for index in range(len(poses)):
        save(tmp_path / f"images/{index:02}.png", np.full((54, 72, 3), 128, np.uint8))
    scene = fastnerf.load_scene(tmp_path, Config(space="bounded", background="black", check_cameras=False))
    rays = scene.space.rays(*scene.splits["test"].cameras.pixel_rays(1))
    truth = torch.tensor(true_depth(poses[8]))
    for prior in ("auto", "none"):
        training = trainer(scene, method="diver32", grid=16, steps=60, batch_rays=128, depth_prior=prior)
        list(training.train())
        _, depth, opacity = training.model.render(rays)
        errors.append((depth / opacity / truth - 1)[truth < scene.space.span(rays)[1]].abs().nanmedian())
    assert errors[0] < min(0.1, errors[1] / 1.5), errors


@pytest.mark.parametrize(
    "settings", [{"space": "unbounded"}, {"method": "diver32", "grid": 8, "space": "bounded"}]
)
def test_the_kernels_pass_on_the_gradient_of_depth(tmp_path, device, settings):
    scene, found = fastnerf.load_scene(mapped(tmp_path, poses=dome(9)), Config(**settings)), []
    for backend in (Backend(device), Backend(device, torch.float16, fused=True)):
        training = trainer(scene, backend, steps=1, batch_rays=8, check_cameras=False, **settings)
        training.batches.recipe = replace(training.batches.recipe, depth=5)  # outweighs the colours
        found.append(
            torch.cat(
                [
                    x.to_dense().flatten()
                    for x in training.optimizer.gradients(training.loss(training.batches.draw()))
                ]
            )
        )
    assert torch.cosine_similarity(*found, dim=0) > 0.99


@pytest.mark.parametrize("change", ["edited", "removed", "added"])
def test_resuming_needs_the_same_depth_maps_and_scoring_does_not(tmp_path, change):
    scene, out = mapped(tmp_path / "scene"), tmp_path / "run"
    settings = {"method": "diver32", "grid": 8, "batch_rays": 8, "downscale": 4, "check_cameras": False}
    path = scene / "images/01 depth.png"
    if change == "added":
        path.unlink()
    fastnerf.fit(scene, out, steps=1, **settings)
    (scene / "images/00 depth.png").write_bytes(b"")  # held out
    assert fastnerf.fit(scene, out, steps=2, resume=True, **settings).step == 2
    path.unlink() if change == "removed" else save(path, millimetres(STUDIO.depth(POSES[2])))
    with pytest.raises(UserError, match=r"depth maps of \S*01\S* were"):
        fastnerf.fit(scene, out, steps=3, resume=True, **settings)
    assert runs.open_scene(fastnerf.load(out))
    edit(out / runs.MANIFEST, lambda content: content["images"].pop("depths"))  # as in older runs
    assert fastnerf.fit(scene, out, steps=3, resume=True, **settings).step == 3


def test_a_run_that_began_without_depths_resumes_without_them(tmp_path):
    scene, out = mapped(tmp_path / "scene"), tmp_path / "run"
    fastnerf.fit(scene, out, steps=1, batch_rays=8, downscale=8)
    edit(out / runs.MANIFEST, lambda content: (content["recipe"].pop("depth"), content.update(format=2)))
    edit(out / runs.MANIFEST, lambda content: content["images"].pop("depths"))
    (scene / "images/01 depth.png").write_bytes(b"")
    assert fastnerf.fit(scene, out, steps=2, resume=True).step == 2
    assert json.loads((out / runs.MANIFEST).read_bytes())["recipe"]["depth"] == 0
