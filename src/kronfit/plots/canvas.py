"""What all figures share: colours, panels, and labels that stay plain text."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axis import Axis, XAxis
from matplotlib.category import StrCategoryFormatter
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FixedFormatter, FuncFormatter

from kronfit.arrays import Array
from kronfit.text import label_text

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#444444"
BLANK = "#e4e4e4"  # where a map has no value
DIVERGING = "RdBu_r"
_DISTINCT = BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "black", "#999999"
MAX_PANELS = 48
_LABELLERS = (FixedFormatter, FuncFormatter, StrCategoryFormatter)


def panels(
    figure: Figure, count: int, across: int, size: tuple[float, float], **shared: Any
) -> Any:
    """`count` panels of this size in inches, in rows of nearly equal length."""
    rows = math.ceil(count / across)
    across = math.ceil(count / rows)
    figure.set_size_inches(across * size[0] + 1.0, rows * size[1] + 0.8)
    grid = figure.subplots(rows, across, squeeze=False, **shared).ravel()
    for spare in range(count, len(grid)):
        grid[spare].remove()
        grid[spare - across].tick_params(labelbottom=True)
    for panel in grid[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return list(grid[:count])


def short(label: Any, most: int = 32) -> str:
    """A label on one line, and no longer than `most`."""
    parts = label if isinstance(label, tuple) else (label,)
    words = [f"{p:.6g}" if isinstance(p, float) and p % 1 else label_text(p) for p in parts]
    text = "".join(c if c.isprintable() else " " for c in ", ".join(words)[: most + 1])
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def title(figure: Figure, text: str) -> None:
    width = int(12 * figure.get_figwidth())
    figure.suptitle(textwrap.fill(short(text, 2 * width), width), fontsize=10)


def evenly_spaced(count: int, most: int) -> Array:
    """At most `most` positions among `count`, evenly spaced and with both ends."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def label_ticks(axis: Axis, labels: Iterable[Any], most: int, at: Array | None = None) -> None:
    """Name some of the positions `at`, which by default are 0, 1, ..."""
    index = labels if isinstance(labels, pd.Index) else pd.Index(list(labels))
    chosen = np.arange(0, len(index), math.ceil(len(index) / most))
    texts = [short(label, 20) for label in index[chosen]]
    slanted = isinstance(axis, XAxis) and len(texts) * max(map(len, texts)) > 36
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(chosen if at is None else at[chosen], texts, minor=False, **style)


def share_note(shown: int, total: int, what: str = "") -> str:
    return f" ({shown:,} of {total:,}{what})" if shown < total else ""


def palette(count: int) -> list[Any]:
    if count <= len(_DISTINCT):
        return list(_DISTINCT[:count])
    return list(colormaps["viridis"](np.linspace(0, 0.95, count)))


def legend(panel: Any, lines: list[Any], labels: Iterable[Any], name: str) -> None:
    """Beside the panel, so that it hides nothing."""
    panel.legend(
        lines,
        [f" {short(label, 20)}" for label in labels],  # one that starts with _ would be dropped
        title=short(name, 20),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(lines) / 14),
        frameon=False,
        fontsize=8,
        title_fontsize=8,
        handlelength=1.2,
        handletextpad=0.2,
    )


def colour_bar(
    figure: Figure, beside: Any, colours: ScalarMappable, label: str = "", **options: Any
) -> None:
    shrink = min(0.8, 4.5 / figure.get_figheight())
    bar = figure.colorbar(colours, ax=beside, shrink=shrink, aspect=25, pad=0.02, **options)
    if (ticks := options.get("ticks")) is not None:
        bar.set_ticks(ticks, labels=[f"{tick:,g}" for tick in ticks])
        bar.minorticks_off()
    bar.set_label(label, fontsize=9)
    bar.ax.tick_params(labelsize=8)


def keep_text_plain(figure: Figure) -> None:
    """Left alone, matplotlib reads the dollar signs in a label as mathematics, or runs TeX."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
    # Its own numbers and dates are mathematics under settings such as `use_mathtext`.
    for axis in figure.findobj(Axis):
        if not isinstance(axis.get_major_formatter(), _LABELLERS):
            for text in axis.findobj(Text):
                text.set_parse_math(text is not axis.label)
