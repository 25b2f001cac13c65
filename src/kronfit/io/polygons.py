"""Polygons from a GeoJSON file, a GeoPackage or a shapefile. They need the extra `maps`."""

from typing import Any

from kronfit.errors import InputError, MissingExtraError
from kronfit.io.files import PathLike, local_file, reading
from kronfit.text import listed, option

SUFFIXES = ".geojson", ".json", ".gpkg", ".shp", ".zip"


def read_polygons(path: PathLike, layer: str | None = None) -> Any:
    """A GeoDataFrame with the file's shapes and all their attributes."""
    file = local_file(path)
    if file.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"{path} must be GeoJSON, a GeoPackage or a shapefile: {', '.join(SUFFIXES)}."
        )
    try:
        import geopandas
    except ImportError:
        raise MissingExtraError.naming("maps", "A file of polygons") from None
    with reading(file, "polygons"):
        layers = geopandas.list_layers(file).dropna()["name"].tolist()
        if not layers:
            raise InputError(f"{path} holds no shapes.")
        if layer not in layers and (layer is not None or len(layers) > 1):
            raise InputError(
                f"{path} has the layers {listed(layers)}. Choose one, as in "
                f"{option('layer', layers[0])}."
            )
        areas = geopandas.read_file(file, layer=layer or layers[0])
    if areas.shape[1] == 1:
        beside = " A shapefile keeps them in its .dbf file." * (file.suffix.lower() == ".shp")
        raise InputError(f"{path} has shapes, but no column of labels for them.{beside}")
    return areas
