"""Exports for votenet, mmdetection3d and spconv."""

import numpy as np
import pytest
import torch
from dense_pointnet2 import DensePointNet2
from samples import QUICK

import pointprime as pp
from pointprime.data.cloud import Cloud
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig, Window
from pointprime.models.loading import convert_to_bytes
from pointprime.models.model import Model
from pointprime.pipeline.spec import ModelSpec, wrap_backbone


@pytest.fixture(scope="module")
def pointnet(tiles, tmp_path_factory):
    out = tmp_path_factory.mktemp("pointnet")
    return pp.pretrain(tiles, out, backbone="pointnet2", inputs=[], **QUICK | {"steps": 1})["run"]


@pytest.mark.parametrize(
    "to, entry, first, last",
    [
        (
            "votenet",
            "model_state_dict",
            "backbone_net.sa1.mlp_module.layer0.conv.weight",
            "backbone_net.fp2.mlp.layer1.bn.bn.num_batches_tracked",
        ),
        (
            "mmdetection3d",
            "state_dict",
            "backbone.SA_modules.0.mlps.0.layer0.conv.weight",
            "backbone.FP_modules.1.mlps.layer1.bn.num_batches_tracked",
        ),
    ],
)
def test_pointnet_has_each_toolboxs_names_and_dense_layers(
    to, entry, first, last, pointnet, tmp_path
):
    pp.export(pointnet, to, tmp_path / "a.pth")
    tensors = torch.load(tmp_path / "a.pth")[entry]
    assert (len(tensors), next(iter(tensors)), list(tensors)[-1]) == (96, first, last)
    assert tensors[first].shape == (64, 4, 1, 1) and not tensors[first][:, 3].any()
    tensors[first] = tensors[first][:, :3]
    dense = DensePointNet2(pp.load_model(pointnet).backbone).state_dict()
    torch.testing.assert_close(list(tensors.values()), list(dense.values()))


def test_bad_arguments_are_refused_and_change_no_file(trained, tmp_path):
    (tmp_path / "mine").write_text("mine")
    model = pp.load_model(trained).path
    for to, out, message in [
        ("onnx", tmp_path / "a", "Use one of"),
        ("votenet", tmp_path / "a", "Use --to spconv"),
        ("spconv", tmp_path / "mine", "exists"),
    ]:
        with pytest.raises(pp.PointprimeError, match=message):
            pp.export(trained, to, out)
    with pytest.raises(pp.PointprimeError, match="the model itself"):
        pp.export(trained, "spconv", model, overwrite=True)
    with pytest.raises(pp.PointprimeError, match="is not an export of pointprime"):
        pp.export(trained, "spconv", tmp_path / "mine", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_overwrite_replaces_an_export_but_no_other_checkpoint(pointnet, tmp_path):
    target = tmp_path / "a.pth"
    pp.export(pointnet, "votenet", target)
    with pytest.raises(pp.PointprimeError, match="pass --overwrite"):
        pp.export(pointnet, "votenet", target)
    pp.export(pointnet, "mmdetection3d", target, overwrite=True)
    torch.save({"state_dict": torch.load(target)["state_dict"] | {"head": torch.ones(1)}}, target)
    with pytest.raises(pp.PointprimeError, match="is not an export of pointprime"):
        pp.export(pointnet, "votenet", target, overwrite=True)


def save_random_model(path, backbone, names, window=None):
    """Return a model, random points' inputs as it scales them, and their unscaled inputs."""
    inputs = Inputs(names=names, intensity_mean=300, intensity_deviation=100)
    preparation = PreprocessingConfig(
        voxel_size=(0.1, 0.1, 0.1), inputs=inputs, density=1, window=window
    )
    spec = ModelSpec(backbone=backbone, preparation=preparation)
    model = Model(spec, wrap_backbone(spec, spec.build_backbone()), path)
    path.write_bytes(convert_to_bytes(model, path))
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, 3, (200, 3))
    fields = {
        field: rng.uniform(0, 600 if field == "intensity" else 1, 200) for field in inputs.fields
    }
    unscaled = {
        "colour": np.c_[fields["red"], fields["green"], fields["blue"]],
        "floor": xyz[:, 2:] - np.percentile(xyz[:, 2], 0.99),
        "intensity": fields.get("intensity", xyz[:, 0])[:, None],
    }
    scaled = preparation.compute_channels(Cloud(np.c_[xyz, np.zeros(200), *fields.values()]))
    unscaled = {name: torch.tensor(values).float() for name, values in unscaled.items()}
    return model, torch.from_numpy(scaled), unscaled


@pytest.mark.parametrize(
    "names", [("colour", "floor"), ("intensity", "floor", "colour"), ("colour",)]
)
@pytest.mark.parametrize("to", ["votenet", "mmdetection3d"])
def test_the_first_layer_takes_the_toolboxs_inputs(to, names, tmp_path):
    window = Window(radius=0.6, points=200)
    model, scaled, unscaled = save_random_model(tmp_path / "model", "pointnet2", names, window)
    pp.export(model.path, to, tmp_path / "a.pth")
    (tensors,) = torch.load(tmp_path / "a.pth").values()
    weight = next(iter(tensors.values()))[..., 0, 0]
    mean = next(tensor for name, tensor in tensors.items() if name.endswith("running_mean"))

    offsets = torch.rand(200, 3)
    colour = unscaled["colour"]
    height = unscaled["floor"]
    channels = [colour - 0.5, height] if to == "votenet" else [height, colour]
    if "intensity" in names:
        channels.append(unscaled["intensity"])
    level = model.backbone.levels[0]
    expected = torch.cat([offsets, scaled], 1) @ level.weights[0] - level.norms[0].running_mean
    actual = torch.cat([offsets, *channels], 1) @ weight.T - mean
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_the_spconv_stem_takes_unscaled_inputs(tmp_path):
    names = ("offset", "intensity", "colour")
    model, scaled, unscaled = save_random_model(tmp_path / "model", "unet", names)
    requirements = pp.export(model.path, "spconv", tmp_path / "a.pth")["needs"]
    assert requirements.endswith(
        "a one, intensity clipped to 300 ± 400, colour from 0 to 1, offset"
    )
    stem = (
        torch.load(tmp_path / "a.pth")["state_dict"]["stem.weight"].flatten(1, 3).permute(1, 2, 0)
    )
    ones = torch.ones(200, 1)
    offsets = torch.rand(200, 3)
    expected = torch.cat([ones, scaled, offsets], 1) @ model.backbone.stem_weight
    actual = torch.cat([ones, unscaled["intensity"], unscaled["colour"], offsets], 1) @ stem
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
