"""A backbone from a custom training loop, and the U-Net's setting `widths`."""

import numpy as np
import pytest
import torch
from samples import QUICK

import pointprime as pp

BACKBONES = {
    "unet": lambda: pp.SparseUNet((0.2, 0.2, 0.3), widths=(8, 12, 20), width=24, offsets=True),
    "pointnet2": lambda: pp.PointNet2(0.8),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_saved_backbone_is_the_start_of_fine_tuning(name, tiles, tmp_path):
    backbone = BACKBONES[name]()
    backbone(pp.Batch.from_points([5 * torch.rand(300, 3)]))  # updates the batch statistics
    path = pp.save_backbone(backbone, tmp_path / "start")
    assert backbone.training and pp.load_model(path).spec.backbone == name
    options = QUICK | {"steps": 1, "freeze": True}
    pp.finetune(tiles / "tile0.laz", tmp_path / "run", init=tmp_path / "start", **options)
    tuned = pp.load_model(tmp_path / "run").backbone
    torch.testing.assert_close(tuned.state_dict(), backbone.state_dict(), atol=0, rtol=0)
    batch = pp.Batch.from_points([5 * torch.rand(300, 3)])
    assert torch.equal(tuned(batch).features, backbone.eval()(batch).features)


def test_a_backbone_that_could_not_be_loaded_is_refused(tmp_path):
    diverged = pp.SparseUNet(widths=(8, 8))
    diverged.stem.data.fill_(torch.nan)
    for backbone, options, message in [
        (torch.nn.Linear(3, 3), {}, "must be a SparseUNet or PointNet2, not Linear"),
        (pp.SparseUNet(inputs=1, widths=(8, 8)), {}, "Name each of its input channels"),
        (pp.SparseUNet(inputs=1, widths=(8, 8)), {"inputs": ["depth"]}, "depth"),
        (diverged, {}, "'stem' is not finite"),
    ]:
        with pytest.raises(pp.PointprimeError, match=message):
            pp.save_backbone(backbone, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_saving_replaces_only_a_saved_backbone_and_only_on_request(pretrained, tmp_path):
    first_digest = pp.load_model(pp.save_backbone(BACKBONES["unet"](), tmp_path)).sha256
    backbone = BACKBONES["unet"]()
    with pytest.raises(pp.PointprimeError, match="overwrite=True"):
        pp.save_backbone(backbone, tmp_path)
    assert (
        pp.load_model(pp.save_backbone(backbone, tmp_path, overwrite=True)).sha256 != first_digest
    )
    with pytest.raises(pp.PointprimeError, match="holds a training run"):
        pp.save_backbone(backbone, pretrained, overwrite=True)


def test_widths_are_saved_inherited_and_checked(tiles, tmp_path):
    tile = tiles / "tile0.laz"
    start = pp.pretrain(tile, tmp_path / "start", widths=[8, 24, 40], **QUICK)["run"]
    model = pp.load_model(pp.finetune(tile, tmp_path / "run", init=start, **QUICK)["run"])
    assert model.backbone.level_widths == (8, 24, 40)
    assert model.predict(np.random.default_rng(0).random((9, 3))).shape == (9,)
    for options, message in [
        ({"init": start, "widths": [8, 8]}, r"--init has \(8, 24, 40\)"),
        ({"backbone": "pointnet2", "widths": [8, 8]}, "widths is for the backbone unet"),
        ({"widths": [8]}, "widths"),
    ]:
        with pytest.raises(pp.PointprimeError, match=message):
            pp.finetune(tile, tmp_path / "other", **options)
