"""A main road with side roads, and one scan of it from a vehicle on that road."""

import math
from random import Random
from typing import NamedTuple

import numpy as np

from pointprime.datasets.simulated.ground import (
    EXTENT,
    create_ground,
    get_cell_centres,
    get_cell_range,
    warp_to_world,
)
from pointprime.datasets.simulated.sensor import LabelledScan, SpinningSensor, scan_scene
from pointprime.datasets.simulated.street import lots, models, roadside
from pointprime.datasets.simulated.street.classes import StreetClass
from pointprime.datasets.simulated.street.frontage import Frontage, Interval, StreetScene
from pointprime.datasets.simulated.street.roadside import CrossSection

DISTRICT_FREQUENCIES = {"residential": 45, "urban": 22, "suburban": 21, "rural": 12}
SENSOR_VEHICLE_RADIUS = 1.3  # metres
MIN_JUNCTION_SPACING = 40.0
MIN_KERB_PARKING_HALF_WIDTH = 2.6


class SideRoad(NamedTuple):
    """A road that leaves the main road at `station`. `sections` are of its low and high sides."""

    station: float
    half_width: float
    sections: tuple[CrossSection, CrossSection]


def _sample_side_roads(scene: StreetScene, is_rural: bool) -> list[SideRoad]:
    side_roads: list[SideRoad] = []
    for station in scene.sample_positions((15 - EXTENT, EXTENT - 15), 160 if is_rural else 70):
        if not side_roads or station - side_roads[-1].station > MIN_JUNCTION_SPACING:
            low, high = (roadside.sample_cross_section(scene.rng, is_rural) for _ in range(2))
            side_roads.append(SideRoad(station, scene.rng.uniform(2.4, 4.5), (low, high)))
    return side_roads


def _round_corner(main: Frontage, side: Frontage, section: CrossSection) -> None:
    """Replace the right angle between two kerbs with an arc."""
    ground = main.scene.ground
    radius = main.scene.rng.uniform(2.5, 9)
    centre_u = side.kerb + side.direction * radius
    centre_v = main.kerb + main.direction * radius
    cells = get_cell_range(side.kerb, centre_u), get_cell_range(main.kerb, centre_v)
    u, v = get_cell_centres(cells[0]), get_cell_centres(cells[1])
    offsets = radius - np.hypot(u[:, None] - centre_u, v - centre_v)
    for mask, class_code, height in (
        (offsets < section.sidewalk_width, StreetClass.SIDEWALK, section.kerb_height),
        (offsets < 0, StreetClass.ROAD, 0),
    ):
        ground.class_codes[cells][mask] = class_code
        ground.heights[cells][mask] = height
        ground.roughness[cells][mask] = 0


def _add_traffic(frontage: Frontage, stations: Interval, half_width: float) -> None:
    rng = frontage.scene.rng
    for station in frontage.scene.sample_positions(stations, rng.uniform(20, 120)):
        model = models.sample_model(rng, models.MOVING_VEHICLES)
        offset = (
            -rng.uniform(0.7, 2)
            if model is models.BICYCLIST
            else rng.uniform(-half_width + 1.2, -1.1)
        )
        frontage.add_object(model, station, offset, rng.gauss(math.pi, 0.05))


def _add_side_road(
    main: Frontage, road: SideRoad, main_sections: list[CrossSection], district: str
) -> None:
    """Add a side road between two blocks, whose strips along `main` are `main_sections`."""

    def get_stations_beyond(offset: float) -> Interval:
        start = main.kerb + main.direction * offset
        return (start, EXTENT) if main.direction > 0 else (-EXTENT, start)

    for direction, section, main_section in zip((-1, 1), road.sections, main_sections):
        side = Frontage(main.scene, 1, road.station + direction * road.half_width, direction)
        side.paint_ground(
            get_stations_beyond(0), (-road.half_width, 0), StreetClass.ROAD, (0.02, 0)
        )
        stations = get_stations_beyond(main_section.width)
        roadside.paint_roadside(side, stations, section)
        _round_corner(main, side, main_section)
        height = section.get_heights((0, section.width))[1]
        lot_stations = get_stations_beyond(main_section.width + lots.LOT_DEPTH)
        lots.add_lots(side, lot_stations, section.width, height, district)
        corner = main.kerb + main.direction * (main_section.width + 0.5)
        lot_corner = corner + main.direction * lots.LOT_DEPTH
        lots.add_boundary(side, (corner, section.width), (lot_corner, section.width))
        roadside.populate_roadside(side, stations, section, district != "rural")
        _add_traffic(side, stations, road.half_width)


def _add_main_frontage(main: Frontage, half_width: float, district: str) -> None:
    """Add everything on one side of the main road: blocks, and the side roads between them."""
    scene = main.scene
    is_rural = district == "rural"
    side_roads = _sample_side_roads(scene, is_rural)
    kerbs, lot_bounds = [-EXTENT], [-EXTENT]
    for road in side_roads:
        for direction, section in zip((-1, 1), road.sections):
            kerbs.append(road.station + direction * road.half_width)
            lot_bounds.append(kerbs[-1] + direction * section.width)
    blocks = list(zip(kerbs[::2], [*kerbs[1::2], EXTENT]))
    lot_rows = zip(lot_bounds[::2], [*lot_bounds[1::2], EXTENT])
    sections = [roadside.sample_cross_section(scene.rng, is_rural) for _ in blocks]
    for stations, section in zip(blocks, sections):
        roadside.paint_roadside(main, stations, section)
    for index, road in enumerate(side_roads):
        _add_side_road(main, road, sections[index : index + 2], district)
    allows_kerb_parking = not is_rural and half_width > MIN_KERB_PARKING_HALF_WIDTH
    for stations, lot_stations, section in zip(blocks, lot_rows, sections):
        height = section.get_heights((0, section.width))[1]
        lots.add_lots(main, lot_stations, section.width, height, district)
        lots.add_background(main, lot_stations, section.width, district)
        roadside.populate_roadside(main, stations, section, allows_kerb_parking)
    _add_traffic(main, (-EXTENT, EXTENT), half_width)


def _add_median(main: Frontage, half_width: float) -> None:
    """Add planted or paved islands along the centre line."""
    scene, rng = main.scene, main.scene.rng
    half_median = rng.uniform(0.6, half_width - 3.8)
    offsets = -half_width - half_median, -half_width + half_median
    is_planted = rng.random() < 0.7
    class_code = StreetClass.TERRAIN if is_planted else StreetClass.OTHER_GROUND
    roughness = roadside.sample_grass_roughness(rng) if is_planted else 0
    for start, end in scene.split_interval((-EXTENT, EXTENT), (25, 90)):
        stations = start, end - rng.uniform(4, 14)
        main.paint_ground(stations, offsets, class_code, (0.2, 0.27, 0.2), roughness)
        for station in scene.sample_positions(stations, 12):
            model = rng.choice(
                (models.TREE, models.SIGN_POST, models.STREET_LAMP, models.SMALL_SHRUB)
            )
            main.add_object(model, station, -half_width)


def simulate_street(rng: np.random.Generator, sensor: SpinningSensor) -> LabelledScan:
    """Generate a random street along x, and return one scan of it in the sensor's frame."""
    scalar_rng = Random(int(rng.integers(1 << 62)))  # ten times faster than NumPy for one value
    ground = create_ground(rng, StreetClass.TERRAIN, roadside.sample_grass_roughness(scalar_rng))
    scene = StreetScene(scalar_rng, ground)
    district = scalar_rng.choices(list(DISTRICT_FREQUENCIES), list(DISTRICT_FREQUENCIES.values()))[
        0
    ]
    is_wide = rng.random() < (0.5 if district in ("suburban", "rural") else 0.1)
    half_width = rng.uniform(4.5, 9) if is_wide else rng.uniform(2.3, 4.3)
    has_median = half_width > 5.5 and rng.random() < 0.6
    kerb_distance = rng.uniform(1.6, 2.6 if has_median else half_width + 0.3)
    position = warp_to_world(ground, 0, kerb_distance - half_width)
    for x in (-2, 0, 2):
        scene.footprints.append((position[0] + x, position[1], SENSOR_VEHICLE_RADIUS))

    crown = min(rng.uniform(0, 0.028) * half_width, 0.12)
    frontages = [Frontage(scene, 0, direction * half_width, direction) for direction in (-1, 1)]
    for main in frontages:
        heights = crown, 0.85 * crown, 0.5 * crown, 0
        main.paint_ground((-EXTENT, EXTENT), (-half_width, 0), StreetClass.ROAD, heights)
    if has_median:
        _add_median(frontages[0], half_width)
    for main in frontages:
        is_different = rng.random() < 0.25
        side_district = scalar_rng.choice(list(DISTRICT_FREQUENCIES)) if is_different else district
        _add_main_frontage(main, half_width, side_district)
    return scan_scene(sensor, position, ground, np.array(scene.solids), rng)
