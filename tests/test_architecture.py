"""Imports point one way, and the public names all resolve."""

import ast
from pathlib import Path

import kronfit as kf

SOURCE = Path(kf.__file__).parent
LAYERS = [
    {"arguments", "arrays", "errors", "limits", "progress", "text"},
    {"linalg"},
    {"kernels", "parallel", "results"},
    {"data"},
    {"spacetime", "matrix"},
    {"io", "plots", "datasets", "sklearn"},
    {"cli"},
    {"__main__", "__init__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
# A fit's `save` and `plot` reach upwards, inside the method.
UPWARDS = {("save", "io"), ("plot", "plots")}


def imports(node, function=None):
    """Each part of kronfit that is imported, with the function in which that happens."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            prefix = f"{child.module}." if isinstance(child, ast.ImportFrom) else ""
            for alias in child.names:
                names = f"{prefix}{alias.name}.".split(".")
                if names[0] == "kronfit" and names[1] in LEVEL:
                    yield function, names[1]
        yield from imports(child, child.name if isinstance(child, ast.FunctionDef) else function)


def test_imports_point_one_way():
    wrong = []
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for function, part in imports(ast.parse(path.read_text(encoding="utf-8"))):
            sideways = LEVEL[part] == LEVEL[own] and {own, part} <= {
                "spacetime",
                "matrix",
                "io",
                "plots",
            }
            if (
                own != part
                and (sideways or LEVEL[part] > LEVEL[own])
                and (function, part) not in UPWARDS
            ):
                wrong.append(f"{path.relative_to(SOURCE)} imports {part}")
    assert wrong == []


def test_every_public_name_resolves_and_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    for name in kf.__all__:
        assert getattr(kf, name) is not None
        assert f"kf.{name}" in manual
    assert callable(kf.glmm)
