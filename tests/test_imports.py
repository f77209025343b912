"""The package's structure, read from its source."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from qresearch.backends.table import BACKENDS, QUANTIZERS

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def trees():
    files = [file for file in (ROOT / "qresearch").rglob("*.py") if file.name != "_modidx.py"]
    return {".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_bytes()) for file in files}


def imported_names(module, tree):
    """Wherever the import stands, and also if it is by name, as for `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = module.split(".")[: -node.level] if node.level else []
            source = ".".join([*parts, node.module] if node.module else parts)
            yield source
            yield from (f"{source}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


def test_there_is_no_import_cycle(trees):
    graph = {
        module.removesuffix(".__init__"): {name for name in imported_names(module, tree) if name != "qresearch"}
        for module, tree in trees.items()
    }
    assert "qresearch.backends.opening" in graph["qresearch.backends.predictor"], "an import inside a function counts"
    TopologicalSorter(graph).prepare()  # Its CycleError lists the modules.


def compared_constants(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.MatchValue):
            operands = [node.value] if isinstance(node, ast.MatchValue) else [node.left, *node.comparators]
            for operand in operands:
                items = operand.elts if isinstance(operand, ast.Tuple | ast.List | ast.Set) else [operand]
                yield from (item for item in items if isinstance(item, ast.Constant))


def test_only_a_backends_own_modules_test_its_name(trees):
    homes = {name: (f"qresearch.backends.{name}", f"qresearch.serving.{name}") for name in BACKENDS}
    homes["torch"] = ("qresearch.backends.pytorch", "qresearch.quantization.bnb")
    home_of = {"onnxruntime": homes["onnx"], "llama.cpp": homes["gguf"]}
    for name, backend in BACKENDS.items():
        home_of |= dict.fromkeys([name, backend.weights, *backend.variants], homes[name])
    del home_of[None], home_of["torch"]  # Whether torch has been imported is no test of a backend.
    assert set(QUANTIZERS) <= set(home_of)
    strays = [
        f"{module}:{constant.lineno} {constant.value}"
        for module, tree in trees.items()
        for constant in compared_constants(tree)
        if constant.value in home_of and not module.startswith(home_of[constant.value])
    ]
    assert strays == []
