"""import-linter checks the layers. This checks single modules, and imports inside functions too."""

import graphlib
import subprocess
import sys

import grimp


def test_no_modules_import_each_other():
    graph = grimp.build_graph("augment", "datamodules", "recipes", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_importing_the_package_and_its_cache_leaves_torch_alone():
    code = "import sys, datamodules, datamodules.cache; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
