"""The rooms of the package, and the order in which they may import each other."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# A room may import itself and those of the lines above it. A name is a folder or a module.
ORDER = {
    "nn": """
        layer node scope precision initializers noise host_arrays microbatches plan
        graph
        weights layers
        kernels
        execution
        reports as_flax
        model
        checks saving quantization lora
        generation published
    """,
    "train": """
        state totals targets scores user_scores options progress provenance selection first_weights
        display devices losses
        run metrics
        objective events
        step
        loop checkpoints reports
        handlers continuing experiment
        resuming
        fit
        trainer custom_trainer
        tuning studies
    """,
}
# `>>` and `+` build a graph, so the classes that define them must reach up to it.
OPERATORS = {
    ("axonal.nn.layer", "axonal.nn.graph.building"),
    ("axonal.nn.layer", "axonal.nn.graph.composite"),
    ("axonal.nn.node", "axonal.nn.layers.arithmetic"),
}
# The same classes name in their annotations what those operators take and give.
ANNOTATIONS = {"axonal.nn.layer", "axonal.nn.node"}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["axonal", *(part for part in parts if part not in ("axonal", "__init__"))])


FILES = [
    *(ROOT / "axonal").glob("*.py"),
    *(
        p
        for top in ("axonal/doctor", "axonal/identity", "axonal/predictor", "data", "nn", "train")
        for p in (ROOT / top).rglob("*.py")
    ),
]
TREES = {module_name(path): ast.parse(path.read_text()) for path in FILES}


def imports(module):
    """The package's modules that one imports anywhere, inside functions too."""
    typing_only = {
        inner
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for inner in ast.walk(node)
    }
    found = set()
    for node in ast.walk(TREES[module]):
        if module in ANNOTATIONS and node in typing_only:
            continue
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in TREES else node.module for name in names}
    return {name for name in found if name in TREES and (module, name) not in OPERATORS}


def room(module):
    """A module's package and room; the room of a package's own `__init__` is `None`."""
    _, package, name, *_ = (*module.split("."), None, None)
    return package, name


@pytest.mark.parametrize("package", ORDER)
def test_a_room_imports_only_from_the_lines_above_it(package):
    lines = [line.split() for line in ORDER[package].strip().splitlines()]
    level = {name: number for number, line in enumerate(lines) for name in line}
    modules = [module for module in TREES if module.startswith(f"axonal.{package}.")]
    assert {room(module)[1] for module in modules} == set(level)

    def allowed(own, other):
        if other is None:
            return False
        # The first line is the base, whose modules use each other.
        return own == other or level[other] < level[own] or level[other] == 0

    wrong = [
        (module, other)
        for module in modules
        for other in imports(module)
        if room(other)[0] == package and not allowed(room(module)[1], room(other)[1])
    ]
    assert wrong == []


@pytest.mark.parametrize("package", ["nn", "data"])
def test_nn_and_data_import_neither_each_other_nor_train(package):
    others = {"nn", "data", "train"} - {package}
    found = [(m, other) for m in TREES if room(m)[0] == package for other in imports(m)]
    assert found
    assert [pair for pair in found if room(pair[1])[0] in others] == []


def test_no_import_makes_a_cycle_even_inside_a_function():
    order = list(graphlib.TopologicalSorter({m: imports(m) for m in TREES}).static_order())
    assert order.index("axonal.train.step.program") < order.index("axonal.train.loop.device_loop")


def test_no_module_reads_the_private_attributes_of_another():
    named_tuple = {"_replace", "_asdict", "_fields"}
    wrong = []
    for module, tree in TREES.items():
        nodes = list(ast.walk(tree))
        own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)} | named_tuple
        for node in nodes:
            if isinstance(getattr(node, "ctx", None), ast.Store):
                own.add(node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", ""))
        for node in nodes:
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = {node.attr} - own
            else:
                names = {a.name for a in node.names} if isinstance(node, ast.ImportFrom) else set()
            wrong += [(module, name) for name in names if name[0] == "_" and name[:2] != "__"]
    assert wrong == []
