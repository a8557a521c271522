"""The public strips beside a road (parking bays, verge and sidewalk), and what stands on them."""

import math
from dataclasses import dataclass
from random import Random

from pointprime.datasets.simulated.street import models, structures, vegetation
from pointprime.datasets.simulated.street.classes import StreetClass
from pointprime.datasets.simulated.street.frontage import Frontage, Interval

PERPENDICULAR_BAY_DEPTH = 4.0  # metres: deeper bays hold cars at a right angle to the road
JUNCTION_CLEARANCE = 4.0


def sample_grass_roughness(rng: Random) -> float:
    """Return the roughness in metres of anything from a mown lawn to a meadow."""
    return vegetation.sample_log_uniform(rng, 0.006, 0.04)


@dataclass(frozen=True)
class CrossSection:
    """The widths of the strips in order from the road, 0 if absent, and their heights in metres."""

    parking_width: float
    verge_width: float
    sidewalk_width: float
    kerb_height: float
    cross_slope: float

    @property
    def width(self) -> float:
        return self.parking_width + self.verge_width + self.sidewalk_width

    def get_heights(self, offsets: Interval) -> Interval:
        """Return the heights of the raised surface at two offsets."""
        near, far = (self.kerb_height + self.cross_slope * offset for offset in offsets)
        return near, far


def sample_cross_section(rng: Random, is_rural: bool) -> CrossSection:
    """Draw the strips of one roadside."""
    if is_rural:
        path_width = rng.uniform(1.8, 3) if rng.random() < 0.35 else 0
        return CrossSection(
            0, rng.uniform(1, 5), path_width, rng.uniform(-0.03, 0.08), rng.gauss(0, 0.03)
        )
    parking_widths = 0, rng.uniform(1.9, 2.5), rng.uniform(4.4, 5.5)
    has_verge = rng.random() < 0.22
    has_sidewalk = rng.random() < (0.75 if has_verge else 0.95)
    return CrossSection(
        parking_width=rng.choices(parking_widths, (60, 29, 11))[0],
        verge_width=vegetation.sample_log_uniform(rng, 0.8, 5) if has_verge else 0,
        sidewalk_width=vegetation.sample_log_uniform(rng, 1.2, 4.2) if has_sidewalk else 0,
        kerb_height=rng.uniform(0.07, 0.15) if rng.random() < 0.7 else rng.uniform(0.02, 0.07),
        cross_slope=rng.gauss(0.02, 0.012),
    )


def paint_roadside(frontage: Frontage, stations: Interval, section: CrossSection) -> None:
    """Paint the sidewalk and the verge, with dropped kerbs and paved crossings."""
    rng = frontage.scene.rng
    offsets = 0, section.width
    frontage.paint_ground(stations, offsets, StreetClass.SIDEWALK, section.get_heights(offsets))
    if section.verge_width:
        offsets = 0, section.parking_width + section.verge_width
        near, far = section.get_heights(offsets)
        heights = near, (near + far) / 2 + rng.uniform(-0.04, 0.12), far + 0.02
        roughness = sample_grass_roughness(rng)
        frontage.paint_ground(stations, offsets, StreetClass.TERRAIN, heights, roughness)
    if section.sidewalk_width:
        offsets = 0, max(section.width - section.sidewalk_width, 1)
        for start in frontage.scene.sample_positions((stations[0], stations[1] - 5), 28):
            crossing = start, start + rng.uniform(2.5, 5)
            ramp = 0.025, section.get_heights(offsets)[1]
            frontage.paint_ground(crossing, offsets, StreetClass.SIDEWALK, ramp)


def add_parked_row(
    frontage: Frontage, stations: Interval, offset: float, yaw: float, occupancy: float
) -> None:
    """Park vehicles at `offset`, at an angle of `yaw` to the road, in a fraction of the bays."""
    rng = frontage.scene.rng
    pitch = 5.2 if yaw == 0 else 2.5 / abs(math.sin(yaw))
    station = stations[0] + pitch / 2
    while station < stations[1] - 0.4 * pitch:
        if rng.random() < occupancy:
            model = models.sample_model(rng, models.PARKED_VEHICLES)
            heading = rng.gauss(yaw, 0.04) + rng.choice((0, math.pi))
            frontage.add_object(model, station, rng.gauss(offset, 0.12), heading)
        station += pitch * rng.uniform(1, 1.2)


def _add_parking_bays(frontage: Frontage, stations: Interval, section: CrossSection) -> None:
    """Add runs of bays, separated by paved or planted build-outs."""
    rng = frontage.scene.rng
    offsets = 0, section.parking_width
    is_perpendicular = section.parking_width > PERPENDICULAR_BAY_DEPTH
    yaw = rng.choice((1.57, 1.57, 1.1)) if is_perpendicular else 0
    lip_height = rng.uniform(0, 0.04)
    back_height = rng.choice((section.get_heights(offsets)[1] - 0.02, lip_height + 0.03))
    paving_roughness = rng.uniform(0, 0.005)
    occupancy = rng.uniform(0.3, 0.95)
    for start, end in frontage.scene.split_interval(stations, (10, 35)):
        bays = start, end - rng.uniform(1.5, 6)
        heights = lip_height, back_height
        frontage.paint_ground(bays, offsets, StreetClass.PARKING, heights, paving_roughness)
        add_parked_row(frontage, bays, section.parking_width / 2, yaw, occupancy)
        if rng.random() < 0.6:
            heights = section.get_heights(offsets)
            roughness = sample_grass_roughness(rng)
            frontage.paint_ground((bays[1], end), offsets, StreetClass.TERRAIN, heights, roughness)
            centre = (bays[1] + end) / 2, section.parking_width / 2
            if rng.random() < 0.75:
                frontage.add_object(models.TREE, *centre)
            if rng.random() < 0.5:
                builder = frontage.create_builder(StreetClass.VEGETATION, *centre)
                vegetation.add_ground_cover(builder, rng, end - bays[1], section.parking_width)


def populate_roadside(
    frontage: Frontage, stations: Interval, section: CrossSection, allows_kerb_parking: bool
) -> None:
    """Add parking bays, parked vehicles, trees, street furniture and pedestrians."""
    scene, rng = frontage.scene, frontage.scene.rng
    clear = stations[0] + JUNCTION_CLEARANCE, stations[1] - JUNCTION_CLEARANCE
    if section.parking_width:
        _add_parking_bays(frontage, clear, section)
    elif allows_kerb_parking and rng.random() < 0.55:
        offset = -1.05 if rng.random() < 0.7 else rng.uniform(-0.7, 0.4)
        add_parked_row(frontage, clear, offset, 0, rng.uniform(0.15, 0.9))

    if section.verge_width:
        offset = section.parking_width + section.verge_width / 2
        if rng.random() < 0.6:
            for station, _ in scene.split_interval(clear, (6, 14)):
                frontage.add_object(models.TREE, station, rng.gauss(offset, 0.15))
        elif rng.random() < 0.3 and not section.parking_width:
            ends = (clear[0], 0.6), (clear[1], 0.6)
            frontage.add_barrier(StreetClass.FENCE, structures.add_guardrail, *ends)
        for station in scene.sample_positions(clear, rng.uniform(8, 60)):
            frontage.add_object(models.SMALL_SHRUB, station, offset)

    for model, mean_gap in ((models.STREET_LAMP, 28), (models.SIGN_POST, 32), (models.BOLLARD, 45)):
        for station in scene.sample_positions(stations, mean_gap):
            offset = rng.choice((section.parking_width + 0.4, section.width - 0.2))
            frontage.add_object(model, station, offset, rng.gauss(0, 0.3))
    if section.sidewalk_width:
        for station in scene.sample_positions(stations, vegetation.sample_log_uniform(rng, 6, 40)):
            model = models.sample_model(rng, models.SIDEWALK_OBJECTS)
            is_moving = model in (models.PEDESTRIAN, models.BICYCLIST)
            inset = rng.uniform(0.3, section.sidewalk_width - 0.3) if is_moving else 0.4
            yaw = rng.gauss(rng.choice((0, math.pi)), 0.4)
            for member in range(rng.choice((1, 1, 1, 2, 3))):
                frontage.add_object(model, station + 0.8 * member, section.width - inset, yaw)
