"""The structural rules of docs/contributing.md."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAX_MODULES_PER_DIRECTORY = 12
# A module imports only from its own entry and from later ones.
LAYERS = (
    "__main__ cli hosts plots training inference models distributions simulate data flow utils "
    "legacy_formats"
)


def get_import_graph():
    """Map each module to those that it imports, also inside functions or for type checking."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("ppfkit/**/*.py")
    }
    del paths["ppfkit"]  # It imports its exports lazily.
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                package = path.parents[node.level - 1].relative_to(ROOT).parts if node.level else ()
                source = ".".join(filter(None, (*package, node.module)))
                for alias in node.names:
                    submodule = f"{source}.{alias.name}"
                    graph[module] |= {submodule if submodule in paths else source} & paths.keys()
    return graph


def test_imports_have_no_cycle():
    graph = get_import_graph()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_imports_follow_the_layers():
    def get_layer(module):
        return LAYERS.split().index(module.split(".")[1])

    upward_imports = [
        (module, imported)
        for module, imports in get_import_graph().items()
        for imported in imports
        if get_layer(imported) < get_layer(module)
    ]
    assert upward_imports == []


@pytest.mark.parametrize("tree", ["ppfkit", "csrc", "bench", "tests"])
def test_directory_sizes(tree):
    sources = (ROOT / tree).rglob("[!_]*")
    counts = collections.Counter(p.parent for p in sources if p.suffix in (".py", ".h", ".cpp"))
    assert {d: count for d, count in counts.items() if count > MAX_MODULES_PER_DIRECTORY} == {}
