"""`score`, and the error report that it shares with `evaluate`."""

import json
import shutil

import laspy
import numpy as np
import pytest
from samples import MAP_ORIGIN, QUICK, simulate_village, write_las

import pointprime as pp
from pointprime.datasets.classes import Classes
from pointprime.io import las as las_format
from pointprime.settings import Settings
from pointprime.tasks.segmentation.error_map import make_error_maps
from pointprime.tasks.segmentation.file_scores import FileComparison, count_code_pairs
from pointprime.tasks.segmentation.metrics import make_confusion_plot

XYZ = MAP_ORIGIN + np.arange(30).reshape(10, 3)
TRUE_CODES = np.array([2, 2, 2, 2, 6, 6, 6, 5, 0, 7])
PREDICTED_CODES = np.array([2, 2, 2, 6, 6, 6, 0, 3, 2, 2])


def get_comparable_part(scores):
    classes = [entry for entry in scores["classes"] if entry["points"]]
    plot = make_confusion_plot(scores)
    others = {key: scores.get(key) for key in ("miou", "accuracy", "points", "files", "official")}
    return sorted(classes, key=lambda entry: entry["code"]), plot.counts.sum(), others


def test_scores_match_a_manual_calculation(tmp_path):
    reference = write_las(tmp_path / "checked.las", XYZ, TRUE_CODES)
    predicted = write_las(tmp_path / "delivered.laz", XYZ + 0.004, PREDICTED_CODES, scale=0.01)
    scores = pp.score(predicted, reference)
    keys = ("precision", "recall", "iou")
    values = {entry["code"]: [entry[key] for key in keys] for entry in scores["classes"]}
    assert values == {
        2: [100, 75, 75],
        3: [0, None, None],
        5: [None, 0, 0],
        6: pytest.approx([200 / 3, 200 / 3, 50]),
    }
    assert scores["files"] == [
        {"path": str(reference), "points": 8, "errors": 3, "accuracy": 62.5, "miou": 125 / 3}
    ]
    plot = make_confusion_plot(scores)
    assert plot.names == ["ground", "low vegetation", "high vegetation", "building", "no class"]
    assert plot.counts.tolist() == [
        [3, 0, 0, 1, 0],
        [0] * 5,
        [0, 1, 0, 0, 0],
        [0, 0, 0, 2, 1],
        [0] * 5,
    ]
    assert pp.score(predicted, reference, merge={3: 5})["miou"] == 75
    assert pp.score(predicted, reference, min_points=2)["miou"] == 62.5
    with pytest.raises(pp.PointprimeError, match="the largest class has 4 points"):
        pp.score(predicted, reference, min_points=5)


@pytest.mark.parametrize("options", [{}, {"merge": {3: 1, 4: 1, 5: 1, 1: 6}, "min_points": 200}])
def test_score_equals_evaluate(options, tmp_path, monkeypatch):
    monkeypatch.setattr(las_format, "CHUNK_POINTS", 3000)
    for index in range(2):
        xyz, codes = simulate_village(index)
        xyz[:5, 2] -= 20  # low noise that the reference does not flag
        codes[5:10] = [0, 7, 18, 9, 9]
        withheld = np.arange(len(xyz)) % 50 == 0
        path = tmp_path / f"checked/{index}/tile.laz"
        write_las(path, np.add(xyz, [40 * index, 0, 0]), codes, withheld=withheld)
    pp.predict("airborne", tmp_path / "checked", tmp_path / "classified")
    expected = pp.evaluate("airborne", tmp_path / "checked", **options)
    scores = pp.score(tmp_path / "classified", tmp_path / "checked", **options)
    assert 0 < scores["miou"] < 100
    assert get_comparable_part(scores) == get_comparable_part(expected)


def test_score_equals_evaluate_on_kitti_label_files(kitti, tmp_path):
    run = pp.finetune(kitti / "sequences/00", tmp_path / "run", **QUICK)["run"]
    pp.predict(run, [kitti / "sequences/00", kitti / "sequences/08"], tmp_path / "out")
    expected = pp.evaluate(run, kitti)
    assert get_comparable_part(pp.score(tmp_path / "out", kitti)) == get_comparable_part(expected)


@pytest.mark.parametrize(
    ("xyz", "message"),
    [
        (XYZ[:-1], "has 9 points, but .* has 10"),
        (XYZ[[0, 1, 3, 2, 4, 5, 6, 7, 8, 9]], r"its point 3 is at \(650009, .* same order"),
        (np.add(XYZ, [0, 0, 0.1]), "its point 1 is at"),
    ],
)
def test_files_whose_points_do_not_correspond_are_refused(xyz, message, tmp_path):
    reference = write_las(tmp_path / "a/tile.laz", XYZ, TRUE_CODES)
    predicted = write_las(tmp_path / "b/tile.laz", xyz, TRUE_CODES[: len(xyz)])
    with pytest.raises(pp.PointprimeError, match=message):
        pp.score(predicted, reference, out=tmp_path / "qa")
    assert not (tmp_path / "qa/report.html").exists()


def test_files_are_paired_by_name(tmp_path, caplog):
    for name in ("checked/a.las", "checked/lost.las", "out/a.copc.laz", "out/b.laz", "other/c.laz"):
        write_las(tmp_path / name, XYZ, TRUE_CODES)
    scores = pp.score(tmp_path / "out", tmp_path / "checked")
    assert [file["path"] for file in scores["files"]] == [str(tmp_path / "checked/a.las")]
    assert "1 reference files have no prediction" in caplog.text
    with pytest.raises(pp.PointprimeError, match="no predicted file has its name"):
        pp.score(tmp_path / "other", tmp_path / "checked")
    write_las(tmp_path / "out/again/a.copc.laz", XYZ, TRUE_CODES)
    with pytest.raises(pp.PointprimeError, match="could be paired with"):
        pp.score(tmp_path / "out", tmp_path / "checked")


def test_another_field_of_the_same_file_is_scored(tmp_path):
    path = write_las(tmp_path / "a.laz", XYZ, TRUE_CODES, label=PREDICTED_CODES.astype("u1"))
    assert pp.score(path, path, predicted_field="label")["accuracy"] == 62.5
    assert laspy.read(path).label.tolist() == PREDICTED_CODES.tolist()


def test_a_report_replaces_only_a_report(trained, tiles, tmp_path):
    for _ in range(2):
        scores = pp.evaluate(trained, tiles / "tile0.laz", out=tmp_path / "qa")
    assert scores["report"] == str(tmp_path / "qa/report.html")
    assert json.loads((tmp_path / "qa/scores.json").read_text())["miou"] == scores["miou"]
    run = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(pp.PointprimeError, match="belongs to a run"):
        pp.evaluate(run, tiles / "tile0.laz", out=run, overwrite=True)


def test_maps_show_where_the_errors_are():
    rng = np.random.default_rng(0)

    def make_comparison(name, x, wrong_width):
        xy = rng.uniform(0, 100, (5000, 2))
        true_codes = np.full(len(xy), 2.0)
        predicted_codes = np.where(xy[:, 0] < wrong_width, 6, 2)
        sample = np.column_stack([np.add(xy, [x, 0]), true_codes, predicted_codes])
        return FileComparison(name, count_code_pairs(true_codes, predicted_codes), sample)

    files = [("distant", 5000, 10), ("west", 0, 0), ("east", 100, 50)]
    classes = Classes.from_codes([2, 6], {"asprs"}, Settings())
    joined, distant = make_error_maps([make_comparison(*file) for file in files], classes)
    assert (joined.paths, distant.paths) == (["west", "east"], ["distant"])
    x = joined.origin[0] + joined.cell_size * np.arange(joined.error_rates.shape[1])
    assert np.nanmin(joined.error_rates[:, abs(x - 125) < 20]) == 100
    assert np.nanmax(joined.error_rates[:, abs(x - 125) > 30]) == 0
    assert np.nanmin(joined.predicted_codes[:, abs(x - 125) < 20]) == 6
