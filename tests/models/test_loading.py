"""Model files are loaded strictly."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from samples import QUICK

import pointprime as pp


def save_edited_model(run, path, change):
    with safetensors.safe_open(Path(run, "model.safetensors"), "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        document = json.loads(file.metadata()["pointprime"])
    change(tensors, document)
    safetensors.torch.save_file(tensors, path, {"pointprime": json.dumps(document)})
    return path


@pytest.mark.parametrize(
    "change, message",
    [
        (
            lambda tensors, _: tensors.pop("backbone.ups.2.weight"),
            "'backbone.ups.2.weight' is missing",
        ),
        (lambda tensors, _: tensors.update(stray=torch.zeros(1)), "'stray' belongs to no layer"),
        (
            lambda tensors, _: tensors.update({"backbone.stem": torch.zeros(2)}),
            "'backbone.stem' has shape",
        ),
        (lambda tensors, _: tensors["backbone.stem"].fill_(torch.nan), "is not finite"),
        (lambda _, document: document.update(format_version=99), "Upgrade pointprime"),
        (
            lambda tensors, _: tensors["backbone.stem"][0, 0, 0].add_(1e-6),
            "checksum does not match",
        ),
        (
            lambda _, document: document["preparation"].update(voxel_size=[9, 9, 9]),
            "checksum does not match",
        ),
        (lambda _, document: document["preparation"].update(voxel_size=[-1, 1, 1]), "is damaged"),
        (lambda _, document: document.update(format_version=1), "checksum does not match"),
        (lambda _, document: document.update(format_version="2"), "is damaged"),
        (lambda _, document: document.pop("checksum"), "is damaged"),
        (lambda _, document: document.clear(), "not a pointprime model"),
    ],
)
def test_init_is_strict(change, message, pretrained, tiles, tmp_path):
    model = save_edited_model(pretrained, tmp_path / "model.safetensors", change)
    with pytest.raises(pp.PointprimeError, match=message):
        pp.finetune(tiles, tmp_path / "run", init=model, **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_model_whose_second_half_is_zeroed_is_refused(trained, tmp_path):
    content = Path(trained, "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(
        content[: len(content) // 2].ljust(len(content), b"\0")
    )
    with pytest.raises(pp.PointprimeError, match=r"model.safetensors: is damaged"):
        pp.load_model(tmp_path)


def downgrade_to_version_1(_, document):
    document["format_version"] = 1
    del document["checksum"], document["training_fingerprints"]


def test_a_missing_init_is_an_error(tiles, tmp_path):
    with pytest.raises(pp.PointprimeError, match="no such model"):
        pp.finetune(tiles, tmp_path / "run", init=tmp_path / "typo", **QUICK)


def test_the_model_file_alone_predicts(trained, tiles, tmp_path):
    copy = shutil.copy(Path(trained, "model.safetensors"), tmp_path / "renamed.safetensors")
    assert pp.evaluate(copy, tiles) == pp.evaluate(trained, tiles)


def test_added_inputs_start_with_no_effect(pretrained, tiles, tmp_path):
    pp.finetune(
        tiles, tmp_path, init=pretrained, inputs=["returns", "offset"], freeze=True, **QUICK
    )
    before, after = (pp.load_model(run).backbone.stem for run in (pretrained, tmp_path))
    assert torch.equal(after, torch.cat([before, torch.zeros(27, 2, 16)], 1))
    # Without a checksum, these zeros must not be taken for damage.
    version_1 = pp.load_model(
        save_edited_model(tmp_path, tmp_path / "old.safetensors", downgrade_to_version_1)
    )
    assert torch.equal(version_1.backbone.stem, after)
