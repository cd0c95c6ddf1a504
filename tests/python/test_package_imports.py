"""No module of the package or of bench/ imports itself by way of others."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def imports_in(package):
    """The package's modules, each with those that it imports, inside functions too."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {name: set(imported(path)) & set(paths) for name, path in paths.items()}


@pytest.mark.parametrize("package", ["python/writehead", "bench"])
def test_imports_form_no_cycle(package):
    graph = imports_in(ROOT / package)
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError lists the modules.


def test_a_cycle_through_a_function_is_found(tmp_path):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p.b import f")
    (package / "b.py").write_text("def f():\n    from p import a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_in(package)).prepare()
