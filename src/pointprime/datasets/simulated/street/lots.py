"""The land beyond the sidewalk: houses, terraces, lawns, woodland and paved yards."""

import math
from dataclasses import dataclass

from pointprime.datasets.simulated.street import models, structures, vegetation
from pointprime.datasets.simulated.street.classes import StreetClass
from pointprime.datasets.simulated.street.frontage import Frontage, Interval, Model
from pointprime.datasets.simulated.street.roadside import add_parked_row, sample_grass_roughness

LOT_DEPTH = 22.0  # metres
BACKGROUND_DEPTH = 55.0


@dataclass(frozen=True)
class Lot:
    """A rectangle whose front edge is at `offset`, with ground heights from front to back."""

    frontage: Frontage
    stations: Interval
    offset: float
    heights: tuple[float, ...]

    def paint_ground(
        self, stations: Interval, class_code: StreetClass, roughness: float = 0
    ) -> None:
        """Paint a strip from the front of the lot to its back."""
        offsets = self.offset, self.offset + LOT_DEPTH
        self.frontage.paint_ground(stations, offsets, class_code, self.heights, roughness)

    def scatter_objects(
        self, frequencies: dict[Model, int], depths: Interval, area_per_object: float
    ) -> None:
        """Add objects at random between two distances from the front edge, on terrain only."""
        scene = self.frontage.scene
        mean_gap = area_per_object / (depths[1] - depths[0])
        for station in scene.sample_positions(self.stations, mean_gap):
            offset = self.offset + scene.rng.uniform(*depths)
            if self.frontage.get_class_code(station, offset) == StreetClass.TERRAIN:
                model = models.sample_model(scene.rng, frequencies)
                self.frontage.add_object(model, station, offset, scene.rng.uniform(0, math.tau))

    def add_building(self, stations: Interval, setback: float, storey_count: int) -> None:
        """Add a building whose facade is `setback` metres behind the front edge."""
        rng = self.frontage.scene.rng
        depth = rng.uniform(8, 13)
        centre = sum(stations) / 2, self.offset + setback
        builder = self.frontage.create_builder(StreetClass.BUILDING, *centre)
        builder.yaw += rng.gauss(0, 0.012 * min(setback, 6))
        x, y, z = builder.origin
        builder.origin = (
            x - math.sin(builder.yaw) * depth / 2,
            y + math.cos(builder.yaw) * depth / 2,
            z,
        )
        structures.add_building(builder, rng, stations[1] - stations[0], depth, storey_count)


def add_boundary(frontage: Frontage, start: tuple[float, float], end: tuple[float, float]) -> None:
    """Add a fence, a hedge, both, or nothing between two (station, offset) positions."""
    kinds = "fence", "hedge", "both", "none"
    kind = frontage.scene.rng.choices(kinds, (32, 30, 22, 16))[0]
    if kind in ("fence", "both"):
        frontage.add_barrier(StreetClass.FENCE, structures.add_fence, start, end)
    if kind in ("hedge", "both"):
        setback = frontage.scene.rng.uniform(0.15, 0.7) if kind == "both" else 0.1
        ends = (start[0], start[1] + setback), (end[0], end[1] + setback)
        frontage.add_barrier(StreetClass.VEGETATION, vegetation.add_hedge, *ends)


def _add_house(lot: Lot) -> None:
    frontage, rng = lot.frontage, lot.frontage.scene.rng
    start, end = lot.stations
    setback = vegetation.sample_log_uniform(rng, 2, 11)
    if end - start > 11 and rng.random() < 0.7:
        width = rng.uniform(2.8, 5.5)
        driveway = start, start + width
        start += width
        paving = rng.choices(
            (StreetClass.SIDEWALK, StreetClass.PARKING, StreetClass.OTHER_GROUND), (7, 2, 1)
        )
        lot.paint_ground(driveway, paving[0])
        garage_setback = setback + rng.uniform(0, 5)
        centre = start - width / 2
        if rng.random() < 0.7:
            builder = frontage.create_builder(
                StreetClass.BUILDING, centre, lot.offset + garage_setback + 3
            )
            structures.add_garage(builder, rng, width, 6)
        if garage_setback > 5 and rng.random() < 0.45:
            model = models.sample_model(rng, models.PARKED_VEHICLES)
            offset = lot.offset + rng.uniform(2.4, garage_setback - 2.4)
            frontage.add_object(model, centre, offset, rng.choice((-1, 1)) * math.pi / 2)
        if rng.random() < 0.3:
            gate = (driveway[0], lot.offset + 0.1), (start, lot.offset + 0.1)
            frontage.add_barrier(StreetClass.FENCE, structures.add_fence, *gate)
    margin = min(rng.uniform(0, 3), (end - start) / 4)
    lot.add_building((start + 0.2 * margin, end - margin), setback, rng.randint(1, 3))
    add_boundary(frontage, (start, lot.offset + 0.1), (end, lot.offset + 0.1))
    add_boundary(frontage, (end, lot.offset + 0.5), (end, lot.offset + setback + rng.uniform(0, 8)))
    lot.scatter_objects(models.GARDEN_OBJECTS, (0.8, setback), rng.uniform(5, 25))
    if rng.random() < 0.3:
        depth = rng.uniform(1, setback)
        builder = frontage.create_builder(
            StreetClass.VEGETATION, (start + end) / 2, lot.offset + depth / 2
        )
        vegetation.add_ground_cover(builder, rng, end - start, depth)


def _add_terrace(lot: Lot) -> None:
    rng = lot.frontage.scene.rng
    lot.paint_ground(lot.stations, StreetClass.SIDEWALK)
    start, end = lot.stations
    gateway = rng.uniform(2.5, 4) if end - start > 10 and rng.random() < 0.35 else 0
    lot.add_building(
        (start + gateway, end), rng.choice((0, 0, rng.uniform(0, 2.5))), rng.randint(1, 4)
    )
    if gateway:
        gate = (start, lot.offset + 0.2), (start + gateway, lot.offset + 0.2)
        lot.frontage.add_barrier(StreetClass.FENCE, structures.add_fence, *gate)


def _add_lawn(lot: Lot) -> None:
    rng = lot.frontage.scene.rng
    area_per_object = vegetation.sample_log_uniform(rng, 35, 400)
    lot.scatter_objects({models.TREE: 6, models.SHRUB: 4}, (0.8, LOT_DEPTH), area_per_object)
    if rng.random() < 0.4:
        offset = lot.offset + vegetation.sample_log_uniform(rng, 0.2, 10)
        add_boundary(lot.frontage, (lot.stations[0], offset), (lot.stations[1], offset))


def _add_woodland(lot: Lot) -> None:
    frontage, rng = lot.frontage, lot.frontage.scene.rng
    edge = rng.uniform(1.5, 5)
    lot.scatter_objects(models.WOODLAND_OBJECTS, (edge, edge + 10), rng.uniform(6, 20))
    start, end = lot.stations
    if rng.random() < 0.6:
        builder = frontage.create_builder(
            StreetClass.VEGETATION, (start + end) / 2, lot.offset + edge + 1
        )
        vegetation.add_ground_cover(builder, rng, end - start, 2 * edge)
    if rng.random() < 0.4:
        add_boundary(frontage, (start, lot.offset + 0.5), (end, lot.offset + 0.5))


def _add_yard(lot: Lot) -> None:
    rng = lot.frontage.scene.rng
    is_car_park = rng.random() < 0.65
    lot.paint_ground(lot.stations, StreetClass.PARKING if is_car_park else StreetClass.OTHER_GROUND)
    depth = rng.uniform(6, 18)
    occupancy = rng.uniform(0.3, 0.9) if is_car_park else 0.1
    add_parked_row(lot.frontage, lot.stations, lot.offset + 3, math.pi / 2, occupancy)
    if depth > 14:
        add_parked_row(lot.frontage, lot.stations, lot.offset + depth - 3, math.pi / 2, occupancy)
    lot.add_building(lot.stations, depth, rng.randint(1, 3))
    if rng.random() < 0.4:
        add_boundary(lot.frontage, (lot.stations[0], lot.offset), (lot.stations[1], lot.offset))


LOT_BUILDERS = _add_house, _add_terrace, _add_lawn, _add_woodland, _add_yard
# The relative frequencies of LOT_BUILDERS in each kind of district.
DISTRICTS = {
    "residential": (75, 6, 8, 5, 6),
    "urban": (25, 55, 5, 2, 13),
    "suburban": (30, 5, 30, 18, 17),
    "rural": (4, 0, 48, 45, 3),
}


def add_lots(
    frontage: Frontage, stations: Interval, offset: float, height: float, district: str
) -> None:
    """Fill the land behind `offset`, where the ground is at `height`, with a row of lots."""
    scene, rng = frontage.scene, frontage.scene.rng
    slope = rng.gauss(0, 0.08 if district == "rural" else 0.025)
    for lot_stations in scene.split_interval(stations, (10, 26)):
        add_contents = rng.choices(LOT_BUILDERS, DISTRICTS[district])[0]
        is_open = add_contents in (_add_lawn, _add_woodland)
        bank = rng.gauss(0.05, 0.3 if is_open else 0.12)
        rises = (bank + slope * LOT_DEPTH * math.sqrt(knot / 6) / 2 for knot in range(1, 7))
        lot = Lot(frontage, lot_stations, offset, (height, *(height + rise for rise in rises)))
        lot.paint_ground(lot_stations, StreetClass.TERRAIN, sample_grass_roughness(rng))
        add_contents(lot)


def add_background(frontage: Frontage, stations: Interval, offset: float, district: str) -> None:
    """Add distant trees and buildings behind the lots that begin at `offset`."""
    scene, rng = frontage.scene, frontage.scene.rng
    for lot_stations in scene.split_interval(stations, (10, 22)):
        lot = Lot(frontage, lot_stations, offset, (0,))
        lot.scatter_objects(models.WOODLAND_OBJECTS, (LOT_DEPTH - 6, BACKGROUND_DEPTH - 15), 90)
        if rng.random() < (0.1 if district == "rural" else 0.6):
            stations = lot_stations[0], lot_stations[1] - 3
            lot.add_building(stations, rng.uniform(LOT_DEPTH, LOT_DEPTH + 12), rng.randint(1, 4))
