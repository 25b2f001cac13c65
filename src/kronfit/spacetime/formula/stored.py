"""A design as plain data, and back: its part of a saved fit."""

from collections.abc import Mapping
from typing import Any

from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design, build_design


def design_state(design: Design) -> dict[str, Any]:
    return {
        "formula": design.formula,
        "data": design.frame,
        "objects": {k: v for k, v in design.objects.items() if not isinstance(v, type)},
        "kernels": [name for name, v in design.objects.items() if isinstance(v, type)],
        "trials": design.trials,
        "weights": design.weights,
        "missing": design.missing,
    }


def restore_design(state: Mapping[str, Any], objects: Any) -> tuple[Design, Rows]:
    """`objects` supplies the user's own kernels, whose code is never stored."""
    if absent := [name for name in state["kernels"] if name not in (objects or {})]:
        raise InputError(
            f"The fit uses a kernel of your own. Load it with objects={{{absent[0]!r}: the class}}."
        )
    own = {name: objects[name] for name in state["kernels"]}
    reading = {name: state[name] for name in ("trials", "weights", "missing")}
    return build_design(
        state["formula"], state["data"], objects={**state["objects"], **own}, **reading
    )
