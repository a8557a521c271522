"""Labels in the point and polygon layers of a GIS vector file, which GDAL reads."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyproj
import shapely

from pointprime.errors import PointprimeError
from pointprime.io.labels import (
    AttributeParser,
    Label,
    LabelError,
    check_label_count,
    find_class_column,
    make_class_column_error,
    raise_label_errors,
)

log = logging.getLogger(__name__)


def read_label_layers(path: Path) -> list[Label]:
    """Return the labels of every layer that has geometries and a class attribute."""
    import pyogrio  # loading GDAL is slow, and label tables do not need it

    try:
        layers = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
        descriptions = {layer: pyogrio.read_info(path, layer) for layer in layers}
        check_label_count(path, sum(item["features"] for item in descriptions.values()))
        fields = {layer: list(item["fields"]) for layer, item in descriptions.items()}
        labelled_layers = _select_layers(path, fields)
        tables = {
            layer: pyogrio.raw.read(path, layer=layer, return_fids=True)
            for layer in labelled_layers
        }
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        reason = str(error).split(";")[0].rstrip(".")
        raise PointprimeError(
            f"{path}: cannot be read as a GIS vector file ({reason}). Save the labels as CSV, "
            "GeoPackage, GeoJSON or a shapefile with its .shx and .dbf."
        ) from None
    labels = []
    for layer, table in tables.items():
        labels += _convert_layer(path, f"layer {layer!r}, " if len(layers) > 1 else "", *table)
    return labels


def _select_layers(path: Path, fields: dict[str, list[str]]) -> list[str]:
    """Of several layers, only those count whose class attribute has a known name."""
    layers = [
        layer
        for layer, names in fields.items()
        if find_class_column(names, needs_known_name=len(fields) > 1)
    ]
    if not layers:
        raise make_class_column_error(path, [name for names in fields.values() for name in names])
    for layer in fields:
        if layer not in layers:
            log.warning(f"{path}: layer {layer!r} is skipped, as it has no attribute 'class'.")
    return layers


def _convert_layer(
    path: Path, row_prefix: str, metadata: dict[str, Any], ids: Any, wkb: Any, columns: Any
) -> list[Label]:
    names = list(metadata["fields"])
    parser = AttributeParser(path, names)
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    crs = _choose_crs(metadata["crs"], geometries)
    labels: list[Label] = []
    errors = []
    for feature_id, geometry, *values in zip(ids, geometries, *columns):
        row = f"{row_prefix}feature {feature_id}"
        try:
            if label := parser.parse_attributes(row, dict(zip(names, map(_format_value, values)))):
                labels += split_geometry(replace(label, crs=crs), geometry)
        except LabelError as error:
            errors.append(f"{row}: {error}")
    raise_label_errors(path, errors)
    return labels


def _format_value(value: object) -> str:
    text = "" if value is None else str(value).strip()
    return "" if text == "nan" else text  # a null in a numeric attribute


def _choose_crs(text: str | None, geometries: Any) -> pyproj.CRS | None:
    """GeoJSON without a CRS counts as WGS 84, even if its coordinates are those of a projection."""
    if not text:
        return None
    crs = pyproj.CRS(text)
    is_off_globe = (abs(shapely.get_coordinates(geometries)) > (360, 90)).any()
    return None if crs.is_geographic and is_off_globe else crs


def parse_wkt(text: str) -> shapely.Geometry:
    """Return the geometry that `text` gives as well-known text."""
    geometry = shapely.from_wkt(text, on_invalid="ignore")
    if geometry is None:
        raise LabelError(f"its geometry {text[:40]!r} is not WKT, such as POINT Z (1 2 3).")
    return geometry


def split_geometry(label: Label, geometry: shapely.Geometry | None) -> Iterator[Label]:
    """Yield `label` for each point of `geometry`, or once for a polygon or multipolygon."""
    if geometry is None or geometry.is_empty:
        raise LabelError("has a class, but no geometry. Delete it, or draw it again.")
    if not math.isfinite(shapely.get_coordinates(geometry).sum()):
        raise LabelError("has a coordinate that is not finite. Delete it, or draw it again.")
    if isinstance(geometry, shapely.Point):
        z = geometry.z if geometry.has_z else math.nan
        yield replace(label, position=(geometry.x, geometry.y, z))
    elif isinstance(geometry, shapely.Polygon | shapely.MultiPolygon):
        polygon = shapely.make_valid(
            shapely.force_2d(geometry), method="structure", keep_collapsed=False
        )
        if polygon.is_empty:
            raise LabelError("its polygon has no area. Delete it, or draw it again.")
        yield replace(label, polygon=polygon)
    elif isinstance(geometry, shapely.MultiPoint | shapely.GeometryCollection):
        for part in geometry.geoms:
            yield from split_geometry(label, part)
    else:
        raise LabelError(f"is a {geometry.geom_type}, which has no area. Buffer it to a polygon.")
