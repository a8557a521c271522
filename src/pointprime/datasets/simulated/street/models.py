"""The catalogue of objects that a street layout draws from."""

from functools import partial
from random import Random

from pointprime.datasets.simulated.street import furniture, people, vegetation, vehicles
from pointprime.datasets.simulated.street.classes import StreetClass
from pointprime.datasets.simulated.street.frontage import Model

CAR = Model(StreetClass.CAR, vehicles.add_car, 1.1)
VAN = Model(StreetClass.OTHER_VEHICLE, vehicles.add_van, 2.4)
TRAILER = Model(StreetClass.OTHER_VEHICLE, vehicles.add_trailer, 1.8)
BUS = Model(StreetClass.OTHER_VEHICLE, vehicles.add_bus, 4.5)
TRUCK = Model(StreetClass.TRUCK, vehicles.add_truck, 3.6)
BICYCLE = Model(StreetClass.BICYCLE, people.add_bicycle, 0.3)
MOTORCYCLE = Model(StreetClass.MOTORCYCLE, people.add_motorcycle, 0.6)
PEDESTRIAN = Model(StreetClass.PERSON, people.add_pedestrian, 0.3)
BICYCLIST = Model(StreetClass.BICYCLIST, people.add_bicyclist, 0.8)
MOTORCYCLIST = Model(StreetClass.MOTORCYCLIST, people.add_motorcyclist, 0.9)
TREE = Model(StreetClass.VEGETATION, vegetation.add_tree, 0.7)
SHRUB = Model(StreetClass.VEGETATION, vegetation.add_shrub)
SMALL_SHRUB = Model(StreetClass.VEGETATION, partial(vegetation.add_shrub, max_height=1.3))
LARGE_SHRUB = Model(StreetClass.VEGETATION, partial(vegetation.add_shrub, max_height=6))
STREET_LAMP = Model(StreetClass.POLE, furniture.add_street_lamp, 0.3)
SIGN_POST = Model(StreetClass.POLE, furniture.add_sign_post, 0.3)
BOLLARD = Model(StreetClass.POLE, furniture.add_bollard, 0.2)
CLUTTER = Model(StreetClass.OTHER_OBJECT, furniture.add_clutter, 0.6)

# Relative frequencies. Rare classes are more frequent than in real streets, to be learnt.
PARKED_VEHICLES = {CAR: 84, VAN: 5, TRAILER: 3, TRUCK: 3, MOTORCYCLE: 5}
MOVING_VEHICLES = {CAR: 55, VAN: 6, BUS: 3, TRUCK: 7, BICYCLIST: 22, MOTORCYCLIST: 7}
SIDEWALK_OBJECTS = {PEDESTRIAN: 45, BICYCLE: 20, MOTORCYCLE: 6, BICYCLIST: 5, CLUTTER: 24}
GARDEN_OBJECTS = {SHRUB: 50, SMALL_SHRUB: 25, TREE: 22, CLUTTER: 3}
WOODLAND_OBJECTS = {TREE: 45, SHRUB: 25, LARGE_SHRUB: 30}


def sample_model(rng: Random, frequencies: dict[Model, int]) -> Model:
    """Draw a model in proportion to its frequency."""
    return rng.choices(list(frequencies), list(frequencies.values()))[0]
