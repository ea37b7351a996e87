"""Each folder imports only from those above it."""

import ast

import pytest

from tests.project.conftest import ROOT

SHARED = ("errors", "progress", "system")
COMPILER = ("ir", "recipe", "frontend", "passes", "targets", "cache", "lock", "bundle", "outputs", "pipeline")
TOOLS = ("emulators", "running", "proposals", "tuning", "verification", "profiling", "serving", "commands")
LAYERS = COMPILER + TOOLS


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def files(layer):
    found = [*(ROOT / "buildsys").glob(f"{layer}.py"), *(ROOT / "buildsys" / layer).rglob("*.py")]
    assert found
    return found


@pytest.mark.parametrize("layer", SHARED + LAYERS)
def test_a_layer_imports_only_from_those_above(layer):
    allowed = {"__version__", *SHARED, *(LAYERS[: LAYERS.index(layer) + 1] if layer in LAYERS else ())}
    for path in files(layer):
        for package, *rest in imports(path):
            assert package != "buildsys" or not rest or rest[0] in allowed, f"{path} imports buildsys.{rest[0]}"
            assert package not in ("onnx", "onnxruntime") or layer == "frontend", f"{path} imports {package}"
            may_run = layer in TOOLS or rest[:1] in (["Error"], ["contents"], ["samples"])  # These only read files.
            assert package != "buildsys_runtime" or may_run, f"{path} imports the runtime"


def test_no_target_imports_a_sibling():
    families = {path.parent.name for path in (ROOT / "buildsys" / "targets").glob("*/__init__.py")}
    for family in families:
        for path in files(f"targets/{family}"):
            siblings = [["buildsys", "targets", other] for other in families - {family}]
            assert not [name for name in imports(path) if name[:3] in siblings], path


def test_the_runtime_imports_nothing_from_the_compiler():
    paths = list((ROOT / "runtime" / "python").rglob("*.py"))
    assert paths and not [path for path in paths if any(name[0] == "buildsys" for name in imports(path))]
