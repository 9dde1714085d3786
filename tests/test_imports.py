"""The package's import graph. import-linter checks the layers; this checks every module."""

from graphlib import TopologicalSorter

import grimp


def test_no_import_cycles_even_through_imports_in_functions():
    graph = grimp.build_graph("tensormatch", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A `CycleError` names the cycle.
    assert order.index("tensormatch.core.view") < order.index("tensormatch.engine.scan")
