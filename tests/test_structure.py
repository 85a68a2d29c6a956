import ast
import sys

import pytest
from harness import ROOT

PACKAGE = ROOT / "src" / "stepwatch"
SHARED = {"_errors", "_format", "_messages", "_model", "_words", "_nvml", "__version__"}
# Data flows one way. Each part may import only the parts named here.
MAY_IMPORT = {
    "_launch": set(),
    "_record": set(),
    "_read": set(),
    "_analyse": {"_read"},
    "_findings": {"_read", "_analyse"},
    "_report": {"_read", "_analyse", "_findings"},
    "_render": set(),
}


def imports(part):
    for path in (PACKAGE / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way_and_never_to_torch(part):
    names = [name.split(".") for name in imports(part)]
    assert {name[1] for name in names if name[0] == "stepwatch"} <= SHARED | MAY_IMPORT[part] | {part}
    assert names and "torch" not in {name[0] for name in names}


def test_the_recorder_needs_only_the_standard_library():
    outside = {name.split(".")[0] for name in imports("_record")} - set(sys.stdlib_module_names)
    assert outside <= {"stepwatch", "sitecustomize", "psutil"}  # psutil is optional, and unused on Linux
