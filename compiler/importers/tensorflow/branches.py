"""Takes the one live side of each Switch on a constant, as TensorFlow 1 leaves around dropout and batch norms."""

from __future__ import annotations

from collections import defaultdict

from .graph import Graph, Node, Port, definition


def decide_branches(graph: Graph) -> None:
    """Such a Switch, and the Merge that ends its branches, become other names for their live operands."""
    undecided = [graph.nodes[name] for name in graph.outer if graph.nodes[name].op == "Switch"]
    if not undecided:
        return
    readers: defaultdict[Port | str, list[str]] = defaultdict(list)  # a control edge reads a whole node
    for name, node in graph.outer.items():
        for text in node.input:
            readers[text[1:] if text.startswith("^") else Port.parse(text)].append(name)
    while decided := [(node, side) for node in undecided if (side := _side(graph, node)) is not None]:
        for node, side in decided:
            graph.nodes[node.name] = Node(node.name, "IdentityN", node.inputs[:1] * 2, {})
            after = (*readers[Port(node.name, 0)], *readers[Port(node.name, 1)])
            graph.pivots.update(name for name in after if graph.outer[name].op == "Identity")
            _skip(graph, Port(node.name, 1 - side), readers)
        undecided = [node for node in undecided if graph.nodes[node.name].op == "Switch"]


def _side(graph: Graph, switch: Node) -> int | None:
    """The output that is live, if the condition is a constant."""
    condition = graph.made_by(switch.inputs[1], "Const") if len(switch.inputs) == 2 else None
    if condition is None or "value" not in condition.attrs:
        return None
    tensor = condition.attrs["value"].tensor
    return int(any(tensor.bool_val) or any(tensor.tensor_content))


def _skip(graph: Graph, start: Port, readers: defaultdict[Port | str, list[str]]) -> None:
    pending: list[Port | str] = [start]
    seen: set[str] = set()
    graph.skipped |= {start} - graph.given
    while pending:
        if (each := pending.pop()) in graph.given:
            continue
        for name in readers.get(each, ()):
            node = graph.nodes[name]
            if graph.outer[name].op == "Merge" and (live := [p for p in node.inputs if p not in graph.skipped]):
                if len(live) == 1:
                    graph.nodes[name] = Node(name, "Identity", (live[0],), {})
            elif name not in seen:
                seen.add(name)
                count = max(node.output_count, len(getattr(definition(node.op), "output_arg", ())))
                ports = [Port(name, index) for index in range(count)]
                graph.skipped |= set(ports) - graph.given
                pending += [name, *ports]
