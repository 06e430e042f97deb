"""A package imports only those in the rows above it, so there is no cycle."""

import ast

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "rl_lightning"
# The small top-level modules come first.
ROWS = [
    ("objectives", "tracing"),
    ("envs",),
    ("networks",),
    ("optim",),
    ("policies",),
    ("data",),
    ("runtime",),
    ("algorithms",),
    ("estimation", "inspection", "loading", "sb3", "shipping", "studies"),
    ("cli",),
    ("__main__",),
]
PARTS = sorted(path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists())


def row(part):
    place = next((number for number, names in enumerate(ROWS, 1) if part in names), 0)
    assert place or not (PACKAGE / part).is_dir(), f"Give {part} a row."
    return place


def imports(node):
    """Every dotted name that is imported when the code runs, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def imported_by(part):
    files = (PACKAGE / part).rglob("*.py") if (PACKAGE / part).is_dir() else [PACKAGE / f"{part}.py"]
    return {name for file in files for name in imports(ast.parse(file.read_text()))}


@pytest.mark.parametrize("part", PARTS)
def test_it_imports_only_the_rows_above(part):
    ours = {name.split(".")[1] for name in imported_by(part) if name.startswith("rl_lightning.")}
    # A public name stands for its home, which may be in any row.
    assert ours - set(PARTS) <= {"__all__", "__version__", "ALGORITHMS"}
    assert [other for other in ours - {part} if row(other) and row(other) >= row(part)] == []


@pytest.mark.parametrize("part", [part for part in PARTS if row(part) < row("runtime")])
def test_nothing_above_the_runtime_knows_lightning(part):
    assert [name for name in imported_by(part) if name.split(".")[0] == "lightning"] == []
