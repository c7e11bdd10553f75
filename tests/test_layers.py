"""The package's structure."""

import ast
import graphlib
import re

from grpox.methods.catalog.registry import RECIPES
from tests.requirements import ROOT

LAYERS = ["core", "runtime", "config", "kernels", "models", "policies", "engine", "data"]
LAYERS += ["environments", "rewards", "rollouts", "methods", "training", "runs", "analysis"]
LAYERS += ["planning", "build", "sweeps", "probes", "api", "selftest", "cli"]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(layer):
    for file in (ROOT / "grpox" / layer).rglob("*.py"):
        yield from imports_of(file)


def test_imports_point_one_way_and_never_to_pytorch():
    assert {path.parent.name for path in ROOT.glob("grpox/*/__init__.py")} == set(LAYERS)
    for index, layer in enumerate(LAYERS):
        forbidden = [f"grpox.{later}." for later in LAYERS[index + 1 :]] + ["torch", "trl"]
        assert not [name for name in imports(layer) if name.startswith(tuple(forbidden))], layer


def test_no_modules_import_each_other_even_inside_a_function_or_for_types():
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for layer in LAYERS
        for file in (ROOT / "grpox" / layer).rglob("*.py")
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports_of(file)}
        for module, file in files.items()
    }
    assert "grpox.engine.scheduler" in graph["grpox.engine.tokens"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises an error that lists a cycle's modules.


def test_the_architecture_page_names_only_files_that_exist_and_every_package():
    page = (ROOT / "docs" / "architecture.md").read_text()
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert len(files) > 30
    assert not [f for f in files if not (ROOT / "grpox" / f).exists() and not (ROOT / f).exists()]
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == LAYERS


def test_the_loop_and_the_train_step_name_no_method():
    assert not [name for name in imports("training") if name.startswith("grpox.methods")]
    for file in ("loop", "learner", "step"):
        words = set(
            re.findall(r"\w+", (ROOT / "grpox" / "training" / f"{file}.py").read_text().lower())
        )
        assert not words & set(RECIPES)
