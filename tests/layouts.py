"""Simulated data, written in the layouts of datasets that need an agreement to download."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from plyfile import PlyData, PlyElement
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from pointprime.datasets.simulated.room import FURNITURE, simulate_room

NYU40 = {
    "wall": 1,
    "floor": 2,
    "bed": 4,
    "sofa": 6,
    "table": 7,
    "bookshelf": 10,
    "cabinet": 3,
    "chair": 5,
}
SUN_CAMERA = np.array([[60.0, 0, 40], [0, 50, 30], [0, 0, 1]])
SUN_TILT = Rotation.from_euler("x", -0.3).as_matrix()


def scannet(root):
    """Two scenes to train on and one to validate, raw and exported. Returns their true boxes."""
    table = "id\traw_category\tnyu40id\n" + "".join(f"0\tmy {n}\t{c}\n" for n, c in NYU40.items())
    (root / "raw").mkdir()
    (root / "exported").mkdir()
    (root / "raw" / "scannetv2-labels.combined.tsv").write_text(table)
    true_boxes = {}
    for seed, scene in enumerate(["scene0000_00", "scene0001_00", "scene0011_00"]):
        (xyz, codes, instances), _ = simulate_room(seed, 1500)
        names = np.array(["", "wall", "floor", *FURNITURE])[codes]
        object_ids = np.where(instances > 0, instances + 2, codes)
        segments = 100 * object_ids + (xyz[:, 0] > 0)
        object_masks = [object_ids == object_id for object_id in np.unique(object_ids)]
        groups = [
            {
                "objectId": index,
                "label": f"my {names[mask][0]}",
                "segments": np.unique(segments[mask]).tolist(),
            }
            for index, mask in enumerate(object_masks)
        ]
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_euler("z", 0.7).as_matrix()
        pose[:3, 3] = -3, 2, 0.1
        stored = ((xyz - pose[:3, 3]) @ pose[:3, :3]).astype("f4")
        colours = np.full((4, len(xyz)), 200, "u1")
        vertices = np.rec.fromarrays([*stored.T, *colours], names="x,y,z,red,green,blue,alpha")

        directory = root / "raw" / "scans" / scene
        directory.mkdir(parents=True)
        for name in ("vh_clean_2", "vh_clean_2.labels", "vh_clean"):
            PlyData([PlyElement.describe(vertices, "vertex")]).write(
                directory / f"{scene}_{name}.ply"
            )
        (directory / f"{scene}.txt").write_text(
            f"axisAlignment = {' '.join(map(str, pose.flat))}\n"
        )
        (directory / f"{scene}.aggregation.json").write_text(json.dumps({"segGroups": groups}))
        indices = json.dumps({"segIndices": segments.tolist()})
        (directory / f"{scene}_vh_clean_2.0.010000.segs.json").write_text(indices)

        true_boxes[scene] = np.array(
            [
                [
                    *(xyz[mask].max(0) + xyz[mask].min(0)) / 2,
                    *np.ptp(xyz[mask], axis=0),
                    NYU40[names[mask][0]],
                ]
                for mask in object_masks[2:]
            ]
        )
        arrays = {
            "vert": np.c_[xyz, colours[:3].T].astype("f4"),
            "bbox": true_boxes[scene],
            "ins_label": instances,
        }
        for part, array in (arrays | {"sem_label": np.vectorize(NYU40.get)(names)}).items():
            np.save(root / "exported" / f"{scene}_{part}.npy", array)
    return true_boxes


def sunrgbd(root):
    """Three depth images of a wall 2.5 m away, with two boxes, none and one. The last is val."""
    box_dtype = [(name, "O") for name in ("classname", "centroid", "coeffs", "orientation")]
    chair = "chair", [0.2, 2.3, -0.7], [0.25, -0.4, 0.5], [0.6, 0.8, 0]
    records = np.empty(3, [(name, "O") for name in ("depthpath", "Rtilt", "K", "groundtruth3DBB")])
    directories = [f"/n/fs/sun3d/data/SUNRGBD/kv1//img{number}/" for number in range(3)]
    for number, boxes in enumerate([[chair, ("lamp", *chair[1:])], [], [chair]]):
        millimetres = np.full((60, 80), 2500, np.uint16)
        millimetres[0, :2] = 0, 8200 + number
        directory = root / "SUNRGBD" / "kv1" / f"img{number}" / "depth"
        directory.mkdir(parents=True)
        Image.fromarray(millimetres << 3 | millimetres >> 13).save(directory / "d.png")
        stored = np.array(boxes, box_dtype) if boxes else np.empty((0, 0))
        records[number] = directories[number] + "depth/d.png", SUN_TILT, SUN_CAMERA, stored
    for name in ("Metadata", "traintestSUNRGBD"):
        (root / "SUNRGBDtoolbox" / name).mkdir(parents=True)
    for name in ("SUNRGBDtoolbox/Metadata/SUNRGBDMeta.mat", "SUNRGBDMeta3DBB_v2.mat"):
        savemat(root / name, {"SUNRGBDMeta": records})
    splits = {
        "alltrain": np.array(directories[:2], object),
        "alltest": np.array(directories[2:], object),
    }
    savemat(root / "SUNRGBDtoolbox" / "traintestSUNRGBD" / "allsplit.mat", splits)


def _make_pose(angles, position):
    """Roll, then pitch, then yaw, written out independently of the reader."""
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles), np.sin(angles)
    pose = np.eye(4)
    pose[:3, :3] = (
        np.array([[cy, -sy, 0], [sy, cy, 0], [0, 0, 1]])
        @ np.array([[cp, 0, sp], [0, 1, 0], [-sp, 0, cp]])
        @ np.array([[1, 0, 0], [0, cr, -sr], [0, sr, cr]])
    )
    pose[:3, 3] = position
    return pose


def _write_component(directory, name, prefix, segment, rows):
    """In reverse, and in small row groups: a reader must join on the keys."""
    rows = [
        {
            key if key.startswith("key.") else f"[{prefix}Component].{key}": value
            for key, value in row.items()
        }
        | {"key.segment_context_name": segment, "index": "ignored"}
        for row in rows[::-1]
    ]
    table = pa.Table.from_pylist(rows)
    for number, field in enumerate(table.schema):
        if field.name.endswith(("shape", "transform")) and pa.types.is_list(field.type):
            size = 3 if field.name.endswith("shape") else 16
            fixed = table[number].cast(pa.list_(field.type.value_type, size))
            table = table.set_column(number, field.name, fixed)
    (directory / name).mkdir(parents=True, exist_ok=True)
    pq.write_table(table, directory / name / f"{segment}.parquet", row_group_size=3)


def _make_image_columns(images):
    columns = {}
    for echo, image in enumerate(images, 1):
        name = f"range_image_return{echo}"
        columns[f"{name}.values"] = None if image is None else image.ravel()
        columns[f"{name}.shape"] = np.int32([0, 0, 0] if image is None else image.shape)
    return columns


def write_waymo_segment(directory, segment, even_beams=False, height=64, width=500):
    """Three frames from a moving car, the first and last labelled.

    Known points are projected into range images. Returns by timestamp those that have a pixel, in
    the reader's order, with their classes.
    """
    mount = _make_pose([0.02, -0.01, 2.6], [1.4, 0.1, 2.1])
    low, high = -0.35, 0.05  # the range of beam inclinations, in radians
    shares = (np.arange(height) + 0.5) / height
    beams = low + (high - low) * (shares if even_beams else shares**0.8)
    lidar = []
    labels = []
    poses = []
    vehicle_poses = []
    expected = {}
    for timestamp in (1000, 2000, 3000):
        rng = np.random.default_rng([timestamp, *segment.encode()])
        heading = np.array([0.03, -0.05, 0.9])
        position = np.array([900.0, -400, 30]) + timestamp / 1000
        sweep = np.linspace(-0.5, 0.5, width)[:, None]
        motion = np.c_[heading + sweep * [0, 0.01, 0.06], position + sweep * [1.2, 1.5, 0]]
        sensors = np.array([_make_pose(row[:3], row[3:]) @ mount for row in motion])
        points = rng.uniform([-25, -25, -3], [25, 25, 1], (3000, 3))
        world = np.c_[points, np.ones(len(points))] @ _make_pose(heading, position).T

        # Each point in the sensor frame of every column. It goes to the column of its azimuth.
        x, y, z, _ = np.einsum("cij,pj->ipc", np.linalg.inv(sensors), world)
        bearing = np.arctan2(y, x) + np.arctan2(mount[1, 0], mount[0, 0])
        column_errors = abs(
            (np.pi - bearing) % (2 * np.pi) / (2 * np.pi) * width - 0.5 - np.arange(width)
        )
        columns = column_errors.argmin(1)
        x, y, z, column_errors = (
            values[np.arange(len(points)), columns] for values in (x, y, z, column_errors)
        )
        beam_errors = abs(np.arctan2(z, np.hypot(x, y))[:, None] - beams[::-1])
        visible = np.flatnonzero((beam_errors.min(1) < 0.004) & (column_errors <= 0.5))
        pixels = beam_errors.argmin(1) * width + columns

        images = np.full((2, height * width, 4), -1, np.float32)
        classes = np.zeros((2, height * width, 2), np.int32)
        codes = rng.choice([1, 14, 18], len(x))
        first = visible[np.unique(pixels[visible], return_index=True)[1]]
        echoes = [first] if timestamp == 3000 else [first[::2], first[1::2]]
        for image, label_image, rows in zip(images, classes, echoes):
            image[pixels[rows], 0] = np.sqrt(x * x + y * y + z * z)[rows]
            image[pixels[rows], 1] = 0.5
            label_image[pixels[rows]] = np.c_[np.full(len(rows), 7), codes[rows]]
        expected[timestamp] = points[np.concatenate(echoes)], codes[np.concatenate(echoes)]

        def make_columns(array, count=len(echoes)):  # noqa: B008
            return _make_image_columns([*array.reshape(2, height, width, -1)[:count], None][:2])

        keys = {"key.frame_timestamp_micros": timestamp, "key.laser_name": np.int8(1)}
        lidar += [
            keys | make_columns(images),
            keys | {"key.laser_name": np.int8(2)} | make_columns(-images),
        ]
        if timestamp != 2000:
            labels.append(keys | make_columns(classes))
        poses.append(
            keys | _make_image_columns([np.tile(motion, (height, 1, 1)).astype(np.float32)])
        )
        vehicle_poses.append(
            {
                "key.frame_timestamp_micros": timestamp,
                "world_from_vehicle.transform": _make_pose(heading, position).ravel(),
            }
        )
    lasers = [
        {
            "key.laser_name": np.int8(name),
            "extrinsic.transform": extrinsic.ravel(),
            "beam_inclination.min": low,
            "beam_inclination.max": high,
            "beam_inclination.values": None if even_beams or name > 1 else beams,
        }
        for name, extrinsic in [(1, mount), (2, np.eye(4))]
    ]
    _write_component(directory, "lidar", "LiDAR", segment, lidar)
    _write_component(directory, "lidar_calibration", "LiDARCalibration", segment, lasers)
    _write_component(directory, "lidar_pose", "LiDARPose", segment, poses)
    _write_component(directory, "lidar_segmentation", "LiDARSegmentationLabel", segment, labels)
    _write_component(directory, "vehicle_pose", "VehiclePose", segment, vehicle_poses)
    return expected


def waymo(root):
    write_waymo_segment(root / "training", "10_1_000")
    write_waymo_segment(root / "validation", "20_1_000")


def write_nuscenes(root):
    """One scan in each of scenes 1 and 2, for training, and of scene 3, for validation."""
    tables = {name: [] for name in ("scene", "sample", "sample_data", "lidarseg")}
    for directory in ("samples/LIDAR_TOP", "lidarseg/v1.0-mini", "v1.0-mini"):
        (root / directory).mkdir(parents=True)
    for n in (1, 2, 3):
        xyz = np.random.default_rng(n).normal(size=(900, 3))
        scan, labels = f"samples/LIDAR_TOP/n{n}.pcd.bin", f"lidarseg/v1.0-mini/d{n}_lidarseg.bin"
        np.c_[xyz, np.zeros((900, 2))].astype("<f4").tofile(root / scan)
        np.repeat(np.uint8([2, 3, 17, 24, 31, 0]), 150).tofile(root / labels)
        tables["scene"].append({"token": f"c{n}", "name": f"scene-{n:04}"})
        tables["sample"].append({"token": f"s{n}", "scene_token": f"c{n}"})
        tables["lidarseg"].append(
            {"token": f"d{n}", "sample_data_token": f"d{n}", "filename": labels}
        )
        for token, name in [(f"d{n}", scan), (f"e{n}", f"sweeps/LIDAR_TOP/w{n}.pcd.bin")]:
            tables["sample_data"].append(
                {"token": token, "sample_token": f"s{n}", "filename": name}
            )
    for name, rows in tables.items():
        (root / "v1.0-mini" / f"{name}.json").write_text(json.dumps(rows))
