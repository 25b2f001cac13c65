"""Values at places: as the cells of a grid, as dots or as polygons, in one map or several."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.plots.canvas import BLANK, GREY, MAX_PANELS, panels, short
from kronfit.plots.scales import Colours
from kronfit.text import listed

MESH = 4000  # the cells of a surface
FEWEST_CELLS, SPARSEST = 30, 12  # a grid has so many places, in one of so many cells or more
MOST_VECTORS = 3000  # more shapes than this become an image within a PDF or an SVG


class Places(ABC):
    """`corners` are points that span the map. A unit across is `squeeze` times a unit up."""

    def __init__(self, corners: Array, names: Sequence[str], geographic: bool) -> None:
        self.names = list(names)
        self.crowd = len(corners)  # the most places in one panel, which sets the size of dots
        self.squeeze = max(np.cos(np.radians(corners[:, 1].mean())), 0.1) if geographic else 1.0
        width, height = np.ptp(corners, axis=0)
        self.tallness = height / width / self.squeeze if width and height else 1.0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def paint(self, panel: Any, values: Array, colours: Colours) -> None:
        """One value for each place, with NaN where there is none."""

    def shape(self, panel: Any) -> None:
        """Give both directions the same scale, unless they are plainly in different units."""
        panel.set_aspect(1 / self.squeeze if 0.05 < self.tallness < 20 else "auto")
        panel.locator_params(nbins=4)


class Dots(Places):
    """Distinct points, from a frame with two columns: across, then up."""

    def __init__(self, frame: pd.DataFrame, geographic: bool) -> None:
        self.xy = frame.to_numpy(float, copy=True)
        across = self.xy[:, 0]
        if geographic and np.ptp(across % 360) < np.ptp(across) - 1e-6:
            across %= 360  # keep the two sides of the date line together
        super().__init__(self.xy, list(frame.columns), geographic)

    def __len__(self) -> int:
        return len(self.xy)

    def paint(self, panel: Any, values: Array, colours: Colours) -> None:
        there = np.flatnonzero(~np.isnan(values))
        width = 2.4 if panel.get_subplotspec().get_gridspec().ncols > 1 else 5.0
        size = float(np.clip(800 * width**2 / max(self.crowd, 1), 3, 25 * width))
        edge = {"edgecolors": GREY, "linewidths": 0.2 * (size > 6)}
        dots = panel.scatter(*self.xy[there].T, c=values[there], s=size, **edge, **colours.style)
        dots.set_rasterized(len(there) > MOST_VECTORS)
        self.shape(panel)


class Raster(Dots):
    """Points where evenly spaced `lines` cross, drawn as cells."""

    def __init__(self, frame: pd.DataFrame, geographic: bool, lines: Sequence[Array]) -> None:
        super().__init__(frame, geographic)
        self.lines = lines
        steps = [line[1] - line[0] for line in lines]
        self.cells = np.rint((self.xy - [line[0] for line in lines]) / steps).astype(int)

    def paint(self, panel: Any, values: Array, colours: Colours) -> None:
        image = np.full((len(self.lines[1]), len(self.lines[0])), np.nan)
        image[self.cells[:, 1], self.cells[:, 0]] = values
        panel.pcolormesh(*self.lines, image, rasterized=True, **colours.style)
        panel.set_facecolor(BLANK)
        self.shape(panel)


def grid_or_dots(frame: pd.DataFrame, geographic: bool) -> Dots:
    dots, lines = Dots(frame, geographic), []
    for values in map(np.unique, dots.xy.T):
        if len(dots) < FEWEST_CELLS or len(values) < 2:
            return dots
        gaps = np.diff(values)
        step = np.median(gaps[gaps < 1.5 * gaps.min()])  # coordinates may have been rounded
        count = np.rint(gaps / step).sum() + 1
        if count > SPARSEST * len(dots):
            return dots
        lines.append(np.linspace(values[0], values[-1], int(count)))
        if np.abs(((values - values[0]) / np.diff(lines[-1][:2]) + 0.5) % 1 - 0.5).max() > 0.1:
            return dots
    filled = len(lines[0]) * len(lines[1]) <= SPARSEST * len(dots)
    return Raster(frame, geographic, lines) if filled else dots


class Surface(Raster):
    """A regular mesh around some sites, without the cells that are far from all of them.

    `frame` holds the cells' centres.
    """

    def __init__(self, sites: pd.DataFrame, geographic: bool) -> None:
        self.sites = dots = Dots(sites, geographic)
        low, high = dots.xy.min(axis=0), dots.xy.max(axis=0)
        alike = 0.05 < dots.tallness < 20 and (high > low).all()
        margin = 0.03 * np.where(high > low, high - low, (high - low).max() or 1.0)
        low, high = low - margin, high + margin
        if geographic:
            low, high = np.maximum(low, [-360, -90]), np.minimum(high, [360, 90])
        scale = np.array([dots.squeeze, 1.0]) if alike else 1 / (high - low)
        width, height = (high - low) * scale
        counts = np.sqrt(MESH * np.array([width / height, height / width]))
        lines = list(map(np.linspace, low, high, counts.astype(int)))
        mesh = np.column_stack([line.ravel() for line in np.meshgrid(*lines)])
        tree = KDTree(dots.xy * scale)
        gaps = tree.query(tree.data, k=[min(2, len(dots))])[0]
        radius = max(1.5 * np.quantile(gaps, 0.9), 0.04 * np.hypot(width, height))
        self.frame = pd.DataFrame(mesh[tree.query(mesh * scale)[0] <= radius], columns=dots.names)
        super().__init__(self.frame, False, lines)
        self.squeeze, self.tallness = dots.squeeze, self.tallness / dots.squeeze

    def paint(self, panel: Any, values: Array, colours: Colours) -> None:
        super().paint(panel, values, colours)
        if len(self.sites) <= 500:
            panel.scatter(*self.sites.xy.T, s=2, c=GREY, linewidths=0)


class Polygons(Places):
    """From a GeoSeries. Those with no value are grey."""

    def __init__(self, shapes: Any) -> None:
        from shapely.plotting import patch_from_polygon

        if others := sorted(set(shapes.geom_type) - {"Polygon", "MultiPolygon"}):
            raise InputError(f"The areas must be polygons or points, not {listed(others)}.")
        # Normal order winds holes against their outlines, which is what leaves them unfilled.
        self.patches = [patch_from_polygon(shape) for shape in shapes.normalize()]
        super().__init__(shapes.total_bounds.reshape(2, 2), ["", ""], in_degrees(shapes))

    def __len__(self) -> int:
        return len(self.patches)

    def paint(self, panel: Any, values: Array, colours: Colours) -> None:
        width = 0.25 if len(self) < 500 else 0.05
        drawn = PatchCollection(self.patches, edgecolor=GREY, linewidth=width, **colours.style)
        drawn.set_cmap(drawn.get_cmap().with_extremes(bad=BLANK))
        drawn.set(array=np.ma.masked_invalid(values), rasterized=len(self) > MOST_VECTORS)
        drawn.update_scalarmappable()
        panel.add_collection(drawn)
        panel.margins(0.01)
        panel.autoscale_view()
        panel.set_axis_off()
        self.shape(panel)


def named_as_degrees(names: Iterable[Any]) -> bool:
    return [str(name).casefold()[:3] for name in names] == ["lon", "lat"]


def in_degrees(shapes: Any) -> bool:
    return bool(shapes.crs is not None and shapes.crs.is_geographic)


def check_count(maps: int) -> None:
    if maps > MAX_PANELS:
        raise InputError(f"One figure holds at most {MAX_PANELS} maps, not {maps}.")


def draw_maps(
    figure: Figure,
    places: Places,
    values: Array,
    captions: Sequence[str],
    colours: Colours,
    quantity: str,
) -> None:
    """A map for each row of `values`."""
    count, places.crowd = len(values), (~np.isnan(values)).sum(axis=1).max()
    width = 5.5 if count == 1 else 3.2 if count <= 3 or count == 9 else 2.6
    size = width, width * float(np.clip(places.tallness, 0.4, 1.4)) + 0.25
    across = 2 if count == 4 else 3 if count == 9 else 4 if count <= 24 else 6
    grid = panels(figure, count, across, size, sharex=True, sharey=True)
    for panel, own, caption in zip(grid, values, captions, strict=True):
        places.paint(panel, own, colours)
        panel.set_title(caption, fontsize=9)
    if any(places.names):
        figure.supxlabel(short(places.names[0]), fontsize=9)
        figure.supylabel(short(places.names[1]), fontsize=9)
    colours.explain(figure, grid, quantity)
