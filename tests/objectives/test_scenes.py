from copy import deepcopy
from math import exp, log

import numpy as np
import pytest
import torch
from samples import QUICK, site, write_las
from simple_streets import simulate_street
from torch.nn.functional import normalize

import pointprime as pp
from pointprime.data.cache import CloudCache
from pointprime.data.crops import CropSampler, SceneBatches
from pointprime.datasets.opening import open_scan
from pointprime.objectives.losses import compute_queue_nce
from pointprime.objectives.scenes import is_same_scene
from pointprime.settings import Augmentation, SceneSettings

NO_AUGMENTATION = Augmentation(rotation=0, flip=False, scale=0, cuboid=1, drop=0)


def make_backbone():
    return pp.SparseUNet(0.5, widths=(16, 16), width=16)


def make_batch(*seeds):
    scenes = [np.array([[seed, 0, 0, 1.0]]) for seed in seeds]
    return pp.Batch.from_points(
        [simulate_street(seed, 8, 100).xyz for seed in seeds], scenes=scenes
    )


def test_queue_nce_equals_its_formula():
    queries, keys = normalize(torch.randn(2, 3, 8), dim=2)
    queue = normalize(torch.randn(5, 8))
    is_masked = torch.rand(3, 5) < 0.4
    terms = []
    for query, key, mask in zip(queries, keys, is_masked):
        positive = exp(query @ key / 0.1)
        negatives = sum(exp(query @ queued_key / 0.1) for queued_key in queue[~mask])
        terms.append(-log(positive / (positive + negatives)))
    loss = compute_queue_nce(queries, keys, queue, is_masked, 0.1)
    assert loss == pytest.approx(np.mean(terms), rel=1e-4)


def test_queued_keys_of_the_same_scene_are_not_negatives():
    objective = pp.DepthContrast(make_backbone(), SceneSettings(queue=3))
    assert [objective(make_batch(0))["contrast"] > 0 for _ in range(4)] == [True] * 3 + [False]
    assert objective(make_batch(1, 2))["contrast"] > 0
    assert objective.scenes[:, 0].tolist() == [0, 1, 2]


def test_far_parts_of_a_large_file_are_other_scenes(pretrained, tmp_path, monkeypatch):
    scan = open_scan(write_las(tmp_path / "one.laz", *site(0)))
    cache = CloudCache([scan], pp.load_model(pretrained).spec.preparation, None, tmp_path)
    batches = SceneBatches(CropSampler(cache, 50))

    def compute_same_scene_share():
        scenes = batches(np.random.default_rng(0).spawn(20)).targets["scenes"]
        return is_same_scene(scenes, scenes).float().mean()

    assert compute_same_scene_share() == 1
    monkeypatch.setattr("pointprime.data.crops.MAX_SCENE_POINTS", 100)
    assert 1 / 20 <= compute_same_scene_share() < 0.7


def test_a_key_is_independent_of_the_rest_of_its_batch():
    objective = pp.DepthContrast(make_backbone()).train()
    objective(make_batch(3, 4))
    keys = [
        deepcopy(objective.teacher)(objective.student, make_batch(0, other)) for other in (1, 2)
    ]
    torch.testing.assert_close(keys[0][0], keys[1][0])
    assert objective.teacher.network.backbone.norm.running_mean.any()


@pytest.mark.parametrize("objective_class", [pp.DepthContrast, pp.Byol])
def test_the_teacher_is_initialised_as_in_the_paper_and_is_an_ema(objective_class):
    objective = objective_class(make_backbone())
    student = objective.student.backbone.stem
    teacher = objective.teacher.network.backbone.stem
    assert torch.equal(student, teacher) == (objective_class is pp.DepthContrast)
    student.data += 1
    expected = 0.999 * teacher + 0.001 * student
    sum(objective(make_batch(0, 1)).values()).backward()
    torch.testing.assert_close(teacher, expected)
    assert student.grad.any() and teacher.grad is None


def test_byol_is_the_squared_distance_to_the_other_views_target():
    objective = pp.Byol(make_backbone())
    outputs = []
    for module in (objective.teacher, objective.predictor):
        module.register_forward_hook(lambda *call: outputs.append(normalize(call[2]).detach()))
    loss = objective(make_batch(0, 1))["distance"].item()
    terms = [2 - 2 * outputs[1][i] @ outputs[0][j] for i, j in [(0, 2), (1, 3), (2, 0), (3, 1)]]
    assert loss == pytest.approx(np.mean(terms), rel=1e-4)


def test_depthcontrast_learns_to_distinguish_scenes():
    objective = pp.DepthContrast(
        make_backbone(), SceneSettings(queue=12, momentum=0.9), NO_AUGMENTATION
    )
    optimiser = torch.optim.Adam(objective.parameters(), 3e-3)
    batch = make_batch(0, 1, 2, 3)
    losses = []
    for _ in range(100):
        optimiser.zero_grad()
        losses.append(objective(batch)["contrast"])
        losses[-1].backward()
        optimiser.step()
    assert sum(losses[-10:]) / 10 < 0.7 * log(1 + 9)


@pytest.mark.parametrize("backbone", ["unet", "pointnet2"])
@pytest.mark.parametrize("method", ["volumes", "depthcontrast", "byol"])
def test_every_method_gives_either_backbone_to_fine_tuning(method, backbone, tiles, tmp_path):
    quick = QUICK | {"steps": 1, "crops": 1}
    pp.pretrain(tiles, tmp_path / "a", method=method, backbone=backbone, **quick)
    result = pp.finetune(tiles, tmp_path / "b", init=tmp_path / "a", **quick)
    assert result["settings"]["backbone"] == backbone
