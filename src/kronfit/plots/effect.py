"""The effect of each predictor: curves with bands over the data's rug, points, or a surface."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kronfit.arrays import Array
from kronfit.errors import TooLargeError
from kronfit.plots import scales
from kronfit.plots.canvas import (
    GREY,
    MAX_PANELS,
    evenly_spaced,
    label_ticks,
    panels,
    short,
    title,
)
from kronfit.plots.curves import ENDS, MOST_BANDS, draw_curves
from kronfit.plots.layout import NothingToDraw, part_note
from kronfit.plots.places import Surface, named_as_degrees
from kronfit.plots.rows import held_note, held_values, names_of, response_name
from kronfit.plots.timeline import Timeline
from kronfit.spacetime.formula.expansion import factors_of, names_in
from kronfit.spacetime.formula.terms import Term
from kronfit.spacetime.results.effects import is_called, is_category
from kronfit.spacetime.results.result import Result
from kronfit.text import option

MOST_RUGS, MOST_TICKS = 4, 1000  # with more levels, there is one rug for all
HEADROOM = 3.0  # a band of amounts is cut off at this multiple of the highest estimate


class _Subject(NamedTuple):
    """A column of the `fit`, or one of its smooths. A `surface` is the term of one."""

    fit: Result
    name: str
    surface: Term | None = None

    @property
    def is_smooth(self) -> bool:
        return self.name not in self.fit.data


def effect(
    figure: Figure,
    fit: Result,
    *,
    name: Any = None,
    by: str | None = None,
    at: Any = None,
    scale: str | None = None,
    part: str | None = None,
    level: float = 0.95,
) -> None:
    model, at = fit if part is None else fit.named_part(part), held_values(at)
    if name is None:
        subjects = [own for own in _everything(model) if own.name != by and own.name not in at]
    else:
        subjects = [subject for own in names_of(name) for subject in _named(model, own)]
    if not subjects:
        raise NothingToDraw("This model has no predictor or smooth to draw.")
    if len(subjects) > MAX_PANELS:
        raise TooLargeError(
            f"One figure holds at most {MAX_PANELS} effects. Choose some with {option('name')}."
        )
    size = (5.5, 3.6) if len(subjects) == 1 else (4.0, 2.9)
    grid = panels(figure, len(subjects), 2 if len(subjects) == 4 else 3, size)
    for panel, subject in zip(grid, subjects, strict=True):
        if subject.surface is not None:
            _surface(figure, panel, subject.fit, subject.surface)
            continue
        levels, own = by or _partner(subject, at), None if subject.is_smooth else scale
        table = subject.fit.effect(subject.name, by=levels, at=at, scale=own, level=level)
        _curves(panel, subject, table, scale)
    others = "; the other predictors are at typical values" * (
        len(model.needs(offset=False, random=False)) > 1 and not all(s.is_smooth for s in subjects)
    )
    heading = f"Effects with {100 * level:g}% intervals{part_note(model)}{held_note(at)}{others}"
    title(figure, heading)


def _parts(fit: Result) -> list[Any]:
    return fit.each(lambda own: own)


def _everything(fit: Result) -> list[_Subject]:
    """Each predictor of the mean; but a surface in place of the columns that only it uses."""
    columns, surfaces = set(), []
    for part in _parts(fit):
        parsed = part.design.parsed
        nodes = [*factors_of(parsed.fixed), *getattr(parsed.others.get("zero"), "factors", ())]
        for term in (term for term in part.design.terms if term.smooth):
            if len(term.axes[0].columns) == 2:
                surfaces.append(_Subject(part, term.label, term))
                nodes += term.nodes[1:]
            else:
                nodes += term.nodes
        columns |= set(names_in(nodes))
    needed = fit.needs(offset=False, random=False)
    return [*(_Subject(fit, name) for name in needed if name in columns), *surfaces]


def _named(fit: Result, name: str) -> list[_Subject]:
    """A smooth has a panel for each part of a hurdle model, and a surface for each level too."""
    found = []
    for part in _parts(fit) if name not in fit.data else ():
        terms = [term for term in part.design.terms if term.smooth and is_called(term, name)]
        surfaces = [_Subject(part, t.label, t) for t in terms if len(t.axes[0].columns) == 2]
        found += surfaces or [_Subject(part, name)] * bool(terms)
    return found or [_Subject(fit, name)]


def _partner(subject: _Subject, at: Any) -> str | None:
    """A category of few levels that interacts with the predictor, and so changes its curve."""
    parts, data = _parts(subject.fit), subject.fit.data
    for term in (term for part in parts for term in part.design.parsed.fixed):
        names = [name for name in names_in(term.values()) if name in data]
        for other in names if subject.name in names else ():
            free = other != subject.name and other not in at
            if free and is_category(parts, data, other) and data[other].nunique() <= MOST_BANDS:
                return other
    return None


def _curves(panel: Any, subject: _Subject, table: pd.DataFrame, scale: str | None) -> None:
    fit, data = subject.fit, subject.fit.data
    *by, along = (table.iloc[:, j] for j in range(table.shape[1] - 4))
    values, column = table.iloc[:, -4:][ENDS].to_numpy(), str(along.name)
    design = next(part.design for part in _parts(fit) if column in part.design.frame)
    smoothed = any(term.smooth and column in term.axes[0].columns for term in design.terms)
    steady = smoothed or not is_category(_parts(fit), data, column)
    line = Timeline.along(design, column) if steady else None
    if line is None or along.nunique() <= 2:
        x, labels = pd.factorize(along)
        draw_curves(panel, x, values, next(iter(by), None), joined=False, dots=True)
        label_ticks(panel.xaxis, labels, 16)
        panel.set_xlim(-0.6, len(labels) - 0.4)
    else:
        (distinct, index), (seen, when) = line.locate(along.to_frame()), line.locate(data)
        x, seen = distinct[index], seen[when]
        members = {
            level: (data[by[0].name] == level).to_numpy()
            for level in (by[0].unique() if by else ())
        }
        for level, own in members.items():  # a level's curve ends where its own data do
            step = np.diff(distinct).max()
            low, high = seen[own].min(initial=np.inf), seen[own].max(initial=-np.inf)
            beyond = (x < low - step) | (x > high + step)
            values = np.where((beyond & (by[0] == level).to_numpy())[:, None], np.nan, values)
        drawn = draw_curves(panel, x, values, next(iter(by), None), joined=True, dots=False)
        rugs = [(seen, GREY)]
        if by and len(drawn) <= MOST_RUGS:
            rugs = [(seen[members[level]], colour) for level, colour in drawn]
        _leave_room(panel, values, len(rugs))
        for row, (ticks, colour) in enumerate(rugs):
            _rug(panel, ticks, colour, row)
        line.mark(panel, along.to_frame())
    panel.set_xlabel(short(column), fontsize=9)
    if subject.is_smooth:
        panel.axhline(0, color=GREY, linewidth=0.6)
        panel.set_ylabel(f"{short(subject.name)}{part_note(fit)}, link scale", fontsize=9)
    else:
        panel.set_ylabel(response_name(fit, scale, False), fontsize=9)


def _leave_room(panel: Any, values: Array, rugs: int) -> None:
    """Below the curves for the rug, and not so much above that a wide band flattens them."""
    finite = values[np.isfinite(values).all(axis=1)]
    if len(finite) and np.ptp(finite):
        low, high = finite[:, 1].min(), finite[:, 2].max()
        if low >= 0 and high > 1:
            high = min(high, HEADROOM * finite[:, [0, 2]].min(axis=1).max())
        panel.set_ylim(low - (0.03 + 0.03 * rugs) * (high - low), high + 0.04 * (high - low))


def _rug(panel: Any, x: Array, colour: Any, row: int) -> None:
    x = np.unique(np.sort(x)[evenly_spaced(len(x), MOST_TICKS)])
    style = {"color": colour, "linewidth": 0.5, "alpha": 0.4 if len(x) > 100 else 0.9}
    panel.vlines(x, 0.025 * row, 0.025 * (row + 1), transform=panel.get_xaxis_transform(), **style)


def _surface(figure: Figure, panel: Any, fit: Any, term: Term) -> None:
    columns, data = list(term.axes[0].columns), fit.data
    if term.level is not None:
        data = data[fit.rows.terms[fit.term_number(term.label)].multiplier > 0]
    mesh = Surface(data[columns].drop_duplicates(), named_as_degrees(columns))
    rows = mesh.frame.assign(**dict.fromkeys(names_in(term.slopes), 1.0))
    if term.level is not None:
        rows = rows.assign(**{n: data[n].iloc[0] for n in names_in([term.level.node]) if n in data})
    values = fit.predict(rows, term=term.label)["estimate"].to_numpy()
    colours = scales.about_zero(values)
    mesh.paint(panel, values, colours)
    colours.explain(figure, panel, "effect, link scale")
    panel.set_title(short(term.label, 40) + part_note(fit), fontsize=9)
    panel.set_xlabel(short(columns[0]), fontsize=9)
    panel.set_ylabel(short(columns[1]), fontsize=9)
