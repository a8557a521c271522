"""The classes of simulated streets."""

from enum import IntEnum


class StreetClass(IntEnum):
    """The values are SemanticKITTI's class codes."""

    CAR = 10
    BICYCLE = 11
    MOTORCYCLE = 15
    TRUCK = 18
    OTHER_VEHICLE = 20
    PERSON = 30
    BICYCLIST = 31
    MOTORCYCLIST = 32
    ROAD = 40
    PARKING = 44
    SIDEWALK = 48
    OTHER_GROUND = 49
    BUILDING = 50
    FENCE = 51
    VEGETATION = 70
    TRUNK = 71
    TERRAIN = 72
    POLE = 80
    TRAFFIC_SIGN = 81
    OTHER_OBJECT = 99


COUNTABLE_CLASSES = frozenset(code for code in StreetClass if code < StreetClass.ROAD)

# Points per 100,000 in 240 scans of a 64-beam sensor, after voxel downsampling.
POINT_FREQUENCIES = {
    StreetClass.CAR: 7295,
    StreetClass.BICYCLE: 218,
    StreetClass.MOTORCYCLE: 169,
    StreetClass.TRUCK: 587,
    StreetClass.OTHER_VEHICLE: 1039,
    StreetClass.PERSON: 620,
    StreetClass.BICYCLIST: 189,
    StreetClass.MOTORCYCLIST: 56,
    StreetClass.ROAD: 21383,
    StreetClass.PARKING: 3124,
    StreetClass.SIDEWALK: 8714,
    StreetClass.OTHER_GROUND: 1173,
    StreetClass.BUILDING: 13441,
    StreetClass.FENCE: 4927,
    StreetClass.VEGETATION: 22469,
    StreetClass.TRUNK: 1147,
    StreetClass.TERRAIN: 11920,
    StreetClass.POLE: 732,
    StreetClass.TRAFFIC_SIGN: 324,
    StreetClass.OTHER_OBJECT: 473,
}
