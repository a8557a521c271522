"""`suggest`, and fine-tuning a segmenter on the labels that it asks for."""

import csv

import numpy as np
import pytest
import torch
from samples import QUICK, sample_label_rows, simulate_village, write_label_table, write_las

import pointprime as pp
from pointprime.datasets.classes import Classes
from pointprime.settings import Settings
from pointprime.tasks.segmentation.few_labels.bands import fit_vegetation_heights
from pointprime.tasks.segmentation.few_labels.corrected_head import CorrectedHead
from pointprime.tasks.segmentation.few_labels.descriptors import Descriptors, PointDescriber
from pointprime.tasks.segmentation.few_labels.features import FeatureSample
from pointprime.tasks.segmentation.few_labels.selection import select_points

XYZ, CODES = simulate_village(0)


@pytest.fixture
def tile(tmp_path):
    return write_las(tmp_path / "tile.laz", XYZ, crs="EPSG:2154")


def get_indices(result):
    return [point["index"] for point in result["points"]]


def test_two_rounds_cover_the_classes_and_train_a_model(tile, tmp_path):
    first = pp.suggest("airborne", tile, tmp_path / "first.csv", count=20)
    with (tmp_path / "first.csv").open() as stream:
        header, *rows = csv.reader(stream)
    indices = get_indices(first)
    assert header == ["x", "y", "z", "class"]
    assert [row[3] for row in rows] == [""] * 20
    assert np.allclose(np.array(rows)[:, :3].astype(float), XYZ[indices], rtol=0, atol=1e-6)
    assert set(CODES[indices]) == set(CODES)  # cars are 2% of the points

    labels = write_label_table(tmp_path / "labels.csv", [(*XYZ[i], CODES[i]) for i in indices])
    indices += get_indices(
        pp.suggest("airborne", tile, tmp_path / "b.csv", count=20, labels=labels)
    )
    assert len(set(indices)) == 40
    write_label_table(labels, [(*XYZ[index], CODES[index]) for index in indices])
    options = {"steps": 10, "crops": 1, "crop_points": 3000}
    run = pp.finetune(tile, tmp_path / "run", labels=labels, init="airborne", **options)["run"]
    assert (pp.load_model(run).predict(XYZ) == CODES).mean() > 0.95


def test_stored_labels_change_nothing(tile, pretrained, tmp_path):
    codes = np.where(np.arange(len(XYZ)) % 2, CODES, 9)
    labelled = write_las(tmp_path / "labelled.laz", XYZ, codes, crs="EPSG:2154")
    results = [pp.suggest(pretrained, path, path.with_suffix(".csv")) for path in (tile, labelled)]
    assert get_indices(results[0]) == get_indices(results[1])
    assert len(set(get_indices(results[0]))) == 100


def test_scans_in_their_own_frames_are_named(simulated_start, kitti, tmp_path):
    out = tmp_path / "labels.csv"
    points = pp.suggest(simulated_start["run"], kitti, out, count=12)["points"]
    assert len({point["path"] for point in points}) > 1
    header, *lines = out.read_text().splitlines()
    assert header == "x,y,z,file,class"
    out.write_text("\n".join([header, *(line + "ab"[i % 2] for i, line in enumerate(lines))]))
    more = pp.suggest(simulated_start["run"], kitti, tmp_path / "more.csv", count=3, labels=out)
    assert len(more["points"]) == 3


def test_labels_are_never_overwritten(tile, pretrained, tmp_path):
    out = tmp_path / "labels.csv"
    pp.suggest(pretrained, tile, out, count=2)
    with pytest.raises(pp.PointprimeError, match="pass --overwrite"):
        pp.suggest(pretrained, tile, out, count=2)
    pp.suggest(pretrained, tile, out, count=3, overwrite=True)
    filled = out.read_text().replace(",\n", ",2\n", 1)
    out.write_text(filled)
    with pytest.raises(pp.PointprimeError, match="has labels or other data"):
        pp.suggest(pretrained, tile, out, labels=out, overwrite=True)
    assert out.read_text() == filled
    (tmp_path / "notes.html").write_text("<p>Notes")
    with pytest.raises(pp.PointprimeError, match=r"notes\.html: has labels or other data"):
        pp.suggest(pretrained, tile, tmp_path / "notes.csv", overwrite=True)
    with pytest.raises(pp.PointprimeError, match="count = 1001"):
        pp.suggest(pretrained, tile, tmp_path / "many.csv", count=1001)


def test_selection_prefers_uncertain_points_that_are_unlike_the_labelled_ones():
    clusters = torch.arange(4000) % 4
    features = 10 * torch.eye(4)[clusters] + 0.1 * torch.randn(4000, 4)
    certain = torch.tensor([1.0, 0]).expand(4000, 2)
    pool = Descriptors(features, certain, torch.empty(4000, 0))
    labelled = Descriptors(*(part[:2] for part in pool))
    rng = np.random.default_rng(0)
    assert sorted(clusters[select_points(pool, labelled, 2, rng)].tolist()) == [2, 3]

    positions = torch.rand(4000, 1)
    probabilities = torch.cat([positions - 0.5, 0.5 - positions], 1).mul(30).softmax(1)
    pool = Descriptors(
        torch.cat([positions, torch.rand(4000, 1)], 1), probabilities, torch.empty(4000, 0)
    )
    chosen = select_points(pool, Descriptors(*(part[:0] for part in pool)), 60, rng)
    assert (abs(positions[chosen] - 0.5) < 0.1).sum() >= 18  # a fifth of the range


def test_vegetation_heights_follow_the_labels():
    rng = np.random.default_rng(0)
    heights = np.r_[rng.uniform(0.1, 3, 2000), rng.uniform(3, 30, 20_000)]
    bands = np.digitize(heights, [1, 3])
    rows = np.concatenate([np.flatnonzero(bands == band)[-40:] for band in range(3)])
    bounds = fit_vegetation_heights(heights[rows], bands[rows], heights, (0.5, 2))
    assert bounds == pytest.approx((1, 3), rel=0.1)
    assert (
        fit_vegetation_heights(heights[rows], rng.permutation(bands[rows]), heights, (1, 2)) is None
    )


@pytest.mark.parametrize("chosen_by", ["class", "features"])
def test_the_corrected_head_has_the_priors_of_the_points(chosen_by):
    """The model calls everything ground, and the labels divide that at a height of about 0.1 m."""
    describer = PointDescriber(pp.load_model("airborne"))
    labels = (torch.rand(20_000) < 0.05).long()
    heights = 0.12 * labels + 0.04 * torch.randn(20_000)
    probabilities = torch.eye(8)[1].expand(20_000, 8)
    rows = torch.cat([torch.zeros(20_000, 64), probabilities, heights[:, None]], 1)
    if chosen_by == "class":
        chosen = torch.cat([(labels == label).nonzero()[:100, 0] for label in range(2)])
    else:
        chosen = (heights > 0.05).nonzero()[:200, 0]
    sample = FeatureSample(rows[chosen], labels[chosen], rows)
    head = CorrectedHead(describer, Classes.from_codes([2, 3], {"asprs"}, Settings()), sample)
    assert 0.015 < head(rows).argmax(1).float().mean() < 0.06  # equal priors would give 0.11


def test_pretraining_keeps_the_classes_and_other_names_are_matched(tile, tmp_path):
    options = QUICK | {"crop_points": 3000}
    adapted = pp.pretrain(tile, tmp_path / "adapted", init="airborne", **options)["run"]
    expected = pp.load_model("airborne").predict(XYZ)
    assert (pp.load_model(adapted).predict(XYZ) == expected).mean() > 0.97

    names = {1: "car", 2: "ground", 5: "tree", 6: "roof"}
    rows = [(*row[:3], names[row[3]]) for row in sample_label_rows(XYZ, CODES)]
    labels = write_label_table(tmp_path / "labels.csv", rows)
    run = pp.finetune(tile, tmp_path / "run", labels=labels, init=adapted, **options)["run"]
    model = pp.load_model(run)
    predicted = np.array(model.class_names)[model.predict_proba(XYZ).argmax(1)]
    assert (predicted == np.vectorize(names.get)(CODES)).mean() > 0.95
