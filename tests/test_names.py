import ast
from collections import defaultdict

from harness import ROOT


def test_a_class_name_means_one_thing_in_the_whole_package():
    modules = defaultdict(list)
    for path in sorted((ROOT / "slurmflash").rglob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                modules[node.name].append(str(path.relative_to(ROOT)))
    assert "Checkpointer" in modules
    assert not {name: paths for name, paths in modules.items() if len(paths) > 1}
