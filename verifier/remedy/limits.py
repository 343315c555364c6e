"""Says which nodes the targets take in a dtype, by asking them to write the code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...compiler.dtypes import DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node
from ...compiler.passes.node_patterns import escaped
from ...compiler.precision import with_precision
from ...compiler.targets import Options, get_target, settings_of
from ..data.part import part_of


class Limits:
    def __init__(self, graph: Graph, targets: Sequence[str], options: Options) -> None:
        self._graph, self._targets, self._options = graph, targets, options
        self._plain = replace(graph.unmixed or graph, ranks=1)
        self._refusing: dict[DType, list[str]] = {}
        self._nodes: dict[object, bool] = {}

    def takes(self, pattern: str, dtype: DType) -> bool:
        return not self._refusing_targets(self._graph, pattern, dtype, self._targets)

    def takes_whole(self, dtype: DType) -> bool:
        if dtype not in self._refusing:
            self._refusing[dtype] = self._refusing_targets(self._graph, "*", dtype, self._targets)
        return not self._refusing[dtype]

    def takes_node(self, node: Node, dtype: DType) -> bool:
        if self.takes_whole(dtype):
            return True
        if (key := (repr(node.op), node.input_types, dtype)) not in self._nodes:
            alone = part_of(self._plain, [node]).graph
            self._nodes[key] = not self._refusing_targets(alone, escaped(node.name), dtype, self._refusing[dtype])
        return self._nodes[key]

    def _refusing_targets(self, graph: Graph, pattern: str, dtype: DType, targets: Sequence[str]) -> list[str]:
        refusing = []
        for name in targets:
            options = replace(self._options, settings=settings_of(name, None, self._options.settings))
            try:
                get_target(name).generate(with_precision(graph, {pattern: dtype}), options)
            except GraphcError:
                refusing.append(name)
        return refusing
