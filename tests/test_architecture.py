"""Imports point one way, names are not reused, and the public names all resolve."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import kronfit as kf

SOURCE = Path(kf.__file__).parent
# Within each folder, from the bottom up. Parts of one layer do not import each other.
LAYERS = {
    (): "errors progress | arguments arrays limits text | linalg | data kernels parallel results"
    " | matrix spacetime | io plots sklearn | datasets | cli | __main__",
    ("spacetime",): "families fields search | formula solvers | estimation | posterior | results"
    " | api assessment",
    (
        "matrix",
    ): "theory | samples | existence | general | hypothesis results | api | core plain_iteration",
}
# A fit's `save` and `plot` reach upwards, inside the method.
UPWARDS = {("save", "io"), ("plot", "plots")}
TREES = {
    path.relative_to(SOURCE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in SOURCE.rglob("*.py")
}


def imports(node, function=None):
    """Each module of kronfit that is imported anywhere, even only for its types."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            prefix = f"{child.module}." if isinstance(child, ast.ImportFrom) else ""
            for alias in child.names:
                package, *name = f"{prefix}{alias.name}".split(".")
                options = (*name, "__init__"), (*name,), (*name[:-1],), (*name[:-1], "__init__")
                if package == "kronfit" and (function, name[0]) not in UPWARDS:
                    yield next(option for option in options if option in TREES)
        yield from imports(child, child.name if isinstance(child, ast.FunctionDef) else function)


def test_imports_point_one_way():
    wrong = []
    for folder, layers in LAYERS.items():
        level = {part: k for k, parts in enumerate(layers.split("|")) for part in parts.split()}
        level["__init__"], depth = -1, len(folder)
        for own in (module for module in TREES if module[:depth] == folder):
            for other in (module for module in imports(TREES[own]) if module[:depth] == folder):
                if own[depth] != other[depth] and level[other[depth]] >= level[own[depth]]:
                    wrong.append(f"{'.'.join(own)} imports {'.'.join(other)}")
    assert wrong == []


def test_no_files_form_a_cycle():
    graph = {module: set(imports(tree)) - {module} for module, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_every_public_name_resolves_and_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    for name in kf.__all__:
        assert getattr(kf, name) is not None
        assert f"kf.{name}" in manual
    assert callable(kf.glmm)


def test_no_class_name_is_defined_twice():
    nodes = [node for tree in TREES.values() for node in tree.body]
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
