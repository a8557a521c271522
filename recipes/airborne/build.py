"""Train the built-in model `airborne`: simulate scenes, pretrain, and fine-tune twice.

    python recipes/airborne/build.py TILES... --out DIR

TILES are the real files that docs/airborne.md lists. An interrupted build continues when it is
run again. The result is DIR/refined/model.safetensors.
"""

import argparse
import logging
from pathlib import Path

import laspy
import numpy as np

import pointprime
from pointprime.datasets.simulated.airborne.layout import simulate_airborne

SETTINGS_PATH = Path(__file__).with_name("settings.toml")
SCENE_COUNT = 600
# Left out until the last stage, whose settings were chosen on them.
HELD_OUT = {"delft_south", "es_sevilla_plaza", "fr1060_6867", "fr_fontblanche", "us_ky_lock4"}
# Favouring rare classes makes shrubs unclassified and trees buildings, so the last stage does not.
REFINEMENT = {
    "steps": 2400,
    "seed": 1,
    "learning_rate": 0.001,
    "crops": 2,
    "crop_points": 24_000,
    "rare_crops": 0,
    "class_balance": 0,
    "lovasz": 0,
}
STAGES = (
    ("pretrained", pointprime.pretrain, {"steps": 200}),
    ("model", pointprime.finetune, {"steps": 9000}),
    ("refined", pointprime.finetune, REFINEMENT),
)


def write_scene(path: Path, seed: int) -> None:
    """Write one simulated scene as LAZ."""
    scan = simulate_airborne(np.random.default_rng(seed))
    points = laspy.create(point_format=6)
    points.xyz = scan.xyz
    points.classification = scan.class_codes
    points.return_number = scan.return_numbers.clip(max=15)
    points.number_of_returns = scan.return_counts.clip(max=15)
    partial_path = path.with_name("partial.laz")
    points.write(partial_path)
    partial_path.replace(path)


def build_model(tiles: list[Path], output_directory: Path) -> None:
    """Write the scenes and the runs below `output_directory`."""
    scene_directory = output_directory / "scenes"
    scene_directory.mkdir(parents=True, exist_ok=True)
    scenes = [scene_directory / f"simulated-{seed:03}.laz" for seed in range(SCENE_COUNT)]
    for seed, path in enumerate(scenes):
        if not path.exists():
            write_scene(path, seed)
    start = None
    for name, verb, options in STAGES:
        run = output_directory / name
        data = [tile for tile in tiles if name == "refined" or tile.stem not in HELD_OUT]
        data += scenes if verb is pointprime.finetune else []
        if not (run / "model.safetensors").exists():
            verb(data, run, init=start, config=SETTINGS_PATH, resume=run.exists(), **options)
        start = run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tiles", nargs="+", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    build_model(arguments.tiles, arguments.out)
