"""A design as plain data, and back: its part of a saved fit."""

from collections.abc import Mapping
from typing import Any

from kronfit.data.readings import WRITING, FileData, Reading
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.build import build_design
from kronfit.spacetime.formula.design import Design


def design_state(design: Design) -> dict[str, Any]:
    """The types, zones, centuries and units of the columns are stored with the data."""
    return {
        "formula": design.formula,
        "formulas": dict(design.formulas),
        "data": design.frame,
        "objects": {k: v for k, v in design.objects.items() if not isinstance(v, type)},
        "kernels": [name for name, v in design.objects.items() if isinstance(v, type)],
        "trials": design.trials,
        "weights": design.weights,
        "missing": design.missing,
        "reading_version": design.version,
        "readings": {
            name: {key: getattr(reading, key) for key in WRITING}
            for name, reading in design.readings.items()
        },
    }


def restore_design(state: Mapping[str, Any], objects: Any) -> tuple[Design, Rows]:
    """`objects` supplies the user's own kernels, whose code is never stored."""
    if absent := [name for name in state["kernels"] if name not in (objects or {})]:
        raise InputError(
            f"The fit uses a kernel of your own. Load it with objects={{{absent[0]!r}: the class}}."
        )
    own = {name: objects[name] for name in state["kernels"]}
    options = {name: state[name] for name in ("trials", "weights", "missing")}
    options["formulas"] = state.get("formulas")
    frame, version = state["data"], state.get("reading_version", 1)
    # Version 1 stored no readings, and took a point in text as the decimal mark.
    written = state.get("readings", {name: {"decimal": "."} for name in frame})
    readings = {
        name: Reading(**{key: fields.get(key) for key in WRITING})
        for name, fields in written.items()
    }
    data, objects = FileData(frame, readings), {**state["objects"], **own}
    return build_design(state["formula"], data, objects=objects, version=version, **options)
