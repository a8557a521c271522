"""The ASPRS class codes, which LAS files follow."""

from pointprime.datasets.dataset import Scheme, parse_class_names
from pointprime.datasets.palette import parse_colours

_CLASS_NAMES = """
    unclassified, ground, low vegetation, medium vegetation, high vegetation, building,
    low noise, model key-point, water, rail, road surface, overlap, wire guard, wire conductor,
    transmission tower, wire connector, bridge deck, high noise, overhead structure,
    ignored ground, snow, temporal exclusion"""
# The standard has none. Viewers agree on grey, brown, three greens, red for buildings and blue.
_COLOURS = """
    b4b7bd c9a572 c3dd7f 7cc254 358f47 e8553d d633c4 8a6d3b 4a90d9 7a4a2b 5f6670 d9d9a8
    f2d43f f7b500 b8860b ffe680 8e7cc3 ff7ad9 5b4b9e a08a68 cfe8ff 3f7f7f
"""

ASPRS_SCHEME = Scheme(
    parse_class_names(_CLASS_NAMES), colours=parse_colours(range(1, 23), _COLOURS), is_fixed=False
)
ASPRS_UNCLASSIFIED = 1
ASPRS_GROUND = 2
ASPRS_VEGETATION = (3, 4, 5)  # low, medium and high
ASPRS_LOW_NOISE = 7
ASPRS_HIGH_NOISE = 18
