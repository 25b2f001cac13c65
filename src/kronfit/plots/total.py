"""An index through time: the total over a grid, its centre of gravity, or the area it occupies."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kronfit.arguments import one_of
from kronfit.errors import InputError
from kronfit.plots.canvas import label_ticks, panels, short, title
from kronfit.plots.curves import ENDS, draw_curves
from kronfit.plots.layout import NothingToDraw, part_note, timeline_of
from kronfit.plots.rows import (
    at_times,
    held_note,
    names_of,
    read_rows,
    require_columns,
    response_name,
)
from kronfit.plots.timeline import Timeline
from kronfit.spacetime.results.result import Result
from kronfit.text import option

MOSTLY = 0.5  # a total is marked if more than this share is from cells that the data hardly inform
MOST_DOTS = 60


def total(
    figure: Figure,
    fit: Result,
    *,
    new: Any = None,
    by: Any = None,
    weights: str | float | None = None,
    mean_of: Any = None,
    show: str = "total",
    times: Any = None,
    at: Any = None,
    scale: str | None = None,
    offset: bool = True,
    random: Any = True,
    part: str | None = None,
    level: float = 0.95,
) -> None:
    one_of(option("show"), show, ("total", "area"))
    model, time = fit if part is None else fit.named_part(part), timeline_of(fit, any_line=True)
    keys, means = names_of(by) or ([time.column] if time else []), names_of(mean_of)
    if not keys:
        raise NothingToDraw(f"The model has no time. Name a column to go by, with {option('by')}.")
    if len(set(keys)) != len(keys) or len(keys) > 2:
        raise InputError(f"{option('by')} takes the column along the axis, and one more at most.")
    if show == "area" and (means or random is not True):
        raise InputError(f"{option('mean_of')} and {option('random')} do not apply to an area.")
    if time is not None and time.column in keys[1:]:
        keys.reverse()
    named = [*keys, *means, *([weights] if isinstance(weights, str) else [])]
    rows = read_rows(fit, new, named, at)
    if times is not None and (time is None or time.column not in keys):
        raise InputError(f"{option('times')} applies only to a total through the model's time.")
    if time is not None and time.column in keys:
        source = rows if time.column in rows else time.fitted
        rows = at_times(rows, time.chosen(source, times, len(source)))
    require_columns(rows, named, new is None)

    options: dict[str, Any] = {"weights": weights, "level": level, "scale": scale, "offset": offset}
    subject = response_name(model, scale, offset)
    if show == "area":
        heading, tables = "Effective area", {"area": model.effective_area(rows, keys, **options)}
    elif means:
        table = model.total(rows, keys, random=random, mean_of=means, **options)
        heading, tables = "Centre of gravity", {f"mean {short(n)}": table.loc[n] for n in means}
    else:
        subject += f" \N{MULTIPLICATION SIGN} {short(weights)}" * isinstance(weights, str)
        table = model.total(rows, keys, random=random, **options)
        heading, tables = "Total", {f"sum of {subject}": table}
    grid = panels(figure, len(tables), 3, (6.5, 3.5) if len(tables) == 1 else (4.0, 3.0))
    line = time if time is not None and time.column == keys[0] else None
    marked = [
        _index(panel, table, name, line, not means)
        for panel, (name, table) in zip(grid, tables.items(), strict=True)
    ]
    heading += " over the fitted rows" * (new is None) + part_note(model) + held_note(at)
    note = "; open dots rest mostly on places that the data hardly inform" * any(marked)
    title(figure, f"{heading}, with {100 * level:g}% intervals{note}")


def _index(panel: Any, table: pd.DataFrame, name: str, line: Timeline | None, amount: bool) -> bool:
    """Gives whether any total is marked as uninformed."""
    keys, values = table.index.to_frame(index=False), table[ENDS].to_numpy()
    along, levels = keys.iloc[:, 0], keys.iloc[:, 1] if keys.shape[1] > 1 else None
    if line is not None:
        times, index = line.locate(keys)
        x = times[index]
        line.mark(panel, keys)
    else:
        x, labels = pd.factorize(along)
        label_ticks(panel.xaxis, labels, 20)
    dots = line is None or along.nunique() <= MOST_DOTS
    draw_curves(panel, x, values, levels, joined=line is not None, dots=dots)
    vague = np.asarray(table.get("uninformed", np.zeros(len(x))) > MOSTLY) & (line is not None)
    if vague.any():
        panel.plot(x[vague], values[vague, 0], "o", color="white", markersize=2.2)
    if amount and not (values < 0).any():
        panel.set_ylim(bottom=0)
    panel.ticklabel_format(axis="y", useOffset=False)
    panel.set_xlabel(short(along.name), fontsize=9)
    panel.set_ylabel(name, fontsize=9)
    return bool(vague.any())
