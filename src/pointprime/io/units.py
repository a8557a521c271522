"""The units that a file states."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pyproj import CRS


class Unit(NamedTuple):
    """A unit of coordinates, and its length."""

    name: str
    metres: float | None  # None for degrees of longitude and latitude


UNITS = {
    "m": Unit("metre", 1),
    "km": Unit("kilometre", 1000),
    "in": Unit("inch", 0.0254),
    "cm": Unit("centimetre", 0.01),
    "mm": Unit("millimetre", 0.001),
    "ft": Unit("foot", 0.3048),
    "us-ft": Unit("US survey foot", 1200 / 3937),
    "degrees": Unit("degree", None),
}

_LOCAL_WKT = (
    'LOCAL_CS["Unknown",LOCAL_DATUM["Unknown",32767],UNIT["{unit.name}",{unit.metres}],'
    'AXIS["X",EAST],AXIS["Y",NORTH]]'
)
_GEOGRAPHIC_WKT = (
    'GEOGCS["Unknown",DATUM["Unknown",SPHEROID["WGS 84",6378137,298.257223563]],'
    'PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433]]'
)
_VERTICAL_WKT = (
    'VERT_CS["Unknown",VERT_DATUM["Unknown",2000],UNIT["{unit.name}",{unit.metres}],AXIS["Z",UP]]'
)


class StatedUnits(NamedTuple):
    """The units of x and y and of z, and the CRS. Each is None if the file does not state it."""

    horizontal: Unit | None = None
    vertical: Unit | None = None
    crs: "CRS | None" = None
    problem: str | None = None  # a sentence on why the units of a stated CRS are unknown

    @classmethod
    def from_crs(cls, crs: "CRS | None") -> "StatedUnits":
        """Return the units of the axes of `crs`."""
        if crs is None or not crs.axis_info:
            return cls()
        axes = [Unit(axis.unit_name, axis.unit_conversion_factor) for axis in crs.axis_info]
        if len(axes) == 1:
            return cls(None, axes[0], crs)
        horizontal = UNITS["degrees"] if crs.is_geographic else axes[0]
        vertical = axes[2] if len(axes) > 2 else None
        return cls(horizontal, vertical, crs)

    def to_wkt(self) -> str | None:
        """Return WKT for the CRS, or for a CRS of unknown datum in these units, or else None."""
        if self.crs:
            from pyproj.exceptions import CRSError  # pyproj is slow to import

            try:
                return self.crs.to_wkt("WKT1_GDAL")  # the version that LAS 1.4 specifies
            except CRSError:
                return self.crs.to_wkt()
        parts = []
        if self.horizontal:
            template = _LOCAL_WKT if self.horizontal.metres else _GEOGRAPHIC_WKT
            parts.append(template.format(unit=self.horizontal))
        if self.vertical:
            parts.append(_VERTICAL_WKT.format(unit=self.vertical))
        if len(parts) == 2:
            return f'COMPD_CS["Unknown",{",".join(parts)}]'
        return parts[0] if parts else None
