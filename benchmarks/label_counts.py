"""Plot the street benchmark's score against the label count, with and without unlabelled scans.

    python benchmarks/label_counts.py COMPARISON --labelled @street-few.txt --val @street-val.txt \
        --unlabelled @street-unlabelled.txt --out DIR

COMPARISON is the directory of a `compare` with the variants simulated and shapes+simulated, whose
pretrained models it starts from. The labels are drawn at random, equally many of each class, and a
larger set contains every smaller one. Finished runs in DIR are reused.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import pointprime as pp
from pointprime.datasets.classes import Classes
from pointprime.datasets.discovery import find_files
from pointprime.datasets.opening import open_scan
from pointprime.settings import Settings

LABELS_PER_CLASS = (5, 20, 80)
FEW_LABEL_STEPS = 300
ALL_LABEL_STEPS = 800
MIN_VALIDATION_POINTS = 1000
PRETRAININGS = {"With unlabelled scans": "shapes+simulated", "Without": "simulated"}


def write_point_labels(labelled, path):
    """Draw the largest set. Return its class count, and the number of labels in the scans."""
    scans = [open_scan(file) for file in find_files(labelled, "train")]
    clouds = [next(scan.read_clouds((), "classification")) for scan in scans]
    rows = np.concatenate([cloud.rows for cloud in clouds])
    files = np.repeat([str(scan.path.absolute()) for scan in scans], list(map(len, clouds)))
    classes = Classes.from_codes([], {scans[0].file.label_scheme}, Settings())
    class_indices = classes.get_class_indices(rows[:, 3])
    rng = np.random.default_rng(0)
    count = max(LABELS_PER_CLASS)
    records = []
    for class_index, code in enumerate(classes.codes):
        candidates = np.flatnonzero(class_indices == class_index)
        if len(candidates) >= count:
            chosen = rng.choice(candidates, count, replace=False)
            records += [(files[row], *rows[row, :3], code) for row in chosen]
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([("file", "x", "y", "z", "class"), *records])
    return len(records) // count, int(np.count_nonzero(class_indices >= 0))


def measure_score(run, labelled, **options):
    """Fine-tune into `run` unless that has scores, and return the mean IoU."""
    if not (run / "scores.json").exists():
        pp.finetune(labelled, run, overwrite=True, **options)
    entries = json.loads((run / "scores.json").read_text())["classes"]
    return np.mean([entry["iou"] for entry in entries if entry["points"] >= MIN_VALIDATION_POINTS])


def draw_curves(label_counts, scores_by_name, path):
    figure = Figure((6.4, 3.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, scores in scores_by_name.items():
        axes.semilogx(label_counts, scores, "o-", label=name)
    axes.set_xticks(label_counts, [f"{count:,}" for count in label_counts])
    axes.set(xlabel="Labelled points", ylabel="Mean IoU", ylim=(0, 60))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparison", type=Path)
    for option in ("--labelled", "--unlabelled", "--val"):
        parser.add_argument(option, required=True)
    parser.add_argument("--out", required=True, type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    label_path = arguments.out / "labels.csv"
    class_count, total_count = write_point_labels(arguments.labelled, label_path)
    options_by_count = {
        class_count * count: {
            "labels": label_path,
            "fraction": count / max(LABELS_PER_CLASS),
            "steps": FEW_LABEL_STEPS,
        }
        for count in LABELS_PER_CLASS
    }
    options_by_count[total_count] = {"steps": ALL_LABEL_STEPS}
    scores_by_name = {}
    for name, pretraining in PRETRAININGS.items():
        scores_by_name[name] = [
            measure_score(
                arguments.out / f"{pretraining}-{label_count}",
                arguments.labelled,
                init=arguments.comparison / "runs" / f"{pretraining}-pretraining-seed0",
                unlabelled=arguments.unlabelled if "shapes" in pretraining else None,
                val=arguments.val,
                **options,
            )
            for label_count, options in options_by_count.items()
        ]
        print(name, dict(zip(options_by_count, np.round(scores_by_name[name], 1).tolist())))
    draw_curves(list(options_by_count), scores_by_name, arguments.out / "label-counts.png")


if __name__ == "__main__":
    main()
