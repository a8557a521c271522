"""The convex solids that simulated objects are assembled from. Lengths are in metres."""

import math
from dataclasses import dataclass
from typing import NamedTuple

type Vector = tuple[float, float, float]
STOREY_HEIGHT = 2.8  # the vertical spacing of windows, of which the lowest storey has none


class Shape(NamedTuple):
    """The intersection of a tapered box and a quadric, in coordinates that span -1 to 1.

    The quadric is x^2 + y^2 + z_weight * z^2 <= radius^2. A taper is the fraction of the box's
    width that is lost between its bottom and its top.
    """

    radius: float = 2.0
    z_weight: float = 1.0
    taper_x: float = 0.0
    taper_y: float = 0.0


BOX = Shape()
ROUNDED_BOX = Shape(radius=1.4)
CYLINDER = Shape(radius=1.0, z_weight=0.0)
ELLIPSOID = Shape(radius=1.0)


class Material(NamedTuple):
    """How a solid interacts with rays.

    Attributes:
        penetration: Mean free path of a ray inside the solid. A ray that leaves it travels on.
        bumpiness: Amplitude of smooth noise that displaces the surface inwards.
        transparency: Probability that a ray ignores the solid.
        dropout: Probability that a ray is absorbed and gives no return.
        opening_period: Horizontal spacing of windows or gaps, or 0 for none.
        opening_fraction: The fraction of `opening_period` that is open.
        window_depth: Recess of windows, which repeat on each storey. With 0, the openings are
            gaps over the full height, as between slats.
    """

    penetration: float = 0.0
    bumpiness: float = 0.0
    transparency: float = 0.0
    dropout: float = 0.0
    opening_period: float = 0.0
    opening_fraction: float = 0.0
    window_depth: float = 0.0


OPAQUE = Material()

# The columns of a solid's row.
CENTRE, SIZE, YAW, PITCH, CLASS_CODE, INSTANCE_ID, SHAPE = 0, 3, 6, 7, 8, 9, 10
MATERIAL = SHAPE + len(Shape._fields)


@dataclass
class ObjectBuilder:
    """Appends the parts of one object to `rows`. In the object's frame, x is forward and z up."""

    rows: list[tuple[float, ...]]
    origin: Vector
    yaw: float
    class_code: int
    instance_id: int = 0

    def add_solid(
        self,
        shape: Shape,
        centre: Vector,
        size: Vector,
        material: Material = OPAQUE,
        yaw: float = 0.0,
        pitch: float = 0.0,
    ) -> None:
        """Add a solid of full extents `size`. `pitch` tilts its z axis towards its x axis."""
        x, y, z = centre
        cosine, sine = math.cos(self.yaw), math.sin(self.yaw)
        position = (
            self.origin[0] + cosine * x - sine * y,
            self.origin[1] + sine * x + cosine * y,
            self.origin[2] + z,
        )
        attributes = self.yaw + yaw, pitch, self.class_code, self.instance_id
        self.rows.append((*position, *size, *attributes, *shape, *material))

    def add_upright(
        self, shape: Shape, base: Vector, size: Vector, material: Material = OPAQUE
    ) -> None:
        """Add a solid whose bottom face is centred on `base`."""
        self.add_solid(shape, (base[0], base[1], base[2] + size[2] / 2), size, material)

    def add_rod(
        self, start: Vector, end: Vector, diameter: float, material: Material = OPAQUE
    ) -> None:
        """Add a cylinder whose axis runs from `start` to `end`."""
        x, y, z = end[0] - start[0], end[1] - start[1], end[2] - start[2]
        centre = start[0] + x / 2, start[1] + y / 2, start[2] + z / 2
        size = diameter, diameter, math.hypot(x, y, z)
        pitch = math.atan2(math.hypot(x, y), z)
        self.add_solid(CYLINDER, centre, size, material, math.atan2(y, x), pitch)

    def add_wheel(
        self, x: float, y: float, diameter: float, width: float, material: Material = OPAQUE
    ) -> None:
        """Add a wheel that stands on z = 0 and rolls along x."""
        z = diameter / 2
        self.add_rod((x, y - width / 2, z), (x, y + width / 2, z), diameter, material)
