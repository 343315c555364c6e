"""What `graphc check` shows of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..compiler.errors import GraphcError, listing
from ..compiler.ir import Declaration, Graph
from ..compiler.ir_text import graph_text
from ..compiler.parallel.plan import plan
from ..compiler.passes import Pass


def summary(graph: Graph) -> str:
    """The signature and the nodes. Of a repeated call, only the first iteration is listed."""
    lines = [f"{graph.name}: {len(graph.nodes)} nodes, {graph.parameter_count():,} parameters, {graph.dtype}"]
    lines += [f"in {dtype}: the nodes that match '{pattern}'" for pattern, dtype in graph.precision]
    if graph.dims:
        lines.append(
            "free dims, with their sample sizes: " + ", ".join(f"{n}={size}" for n, size in graph.dims.items())
        )
    later = {frame.prefix for node in graph.nodes for frame in node.scope if frame.iteration}
    shown = [node for node in graph.nodes if not any(frame.iteration for frame in node.scope)]

    def in_first_iteration(name: str) -> bool:
        return not any(name[: end + 1] in later for end, character in enumerate(name) if character == ".")

    rows = [
        (kind, name, str(declaration.type))
        for kind, section in (("input", graph.inputs), ("weight", graph.weights), ("state", graph.state))
        for name, declaration in section.items()
        if in_first_iteration(name)
    ]
    rows += [(node.op.name, value.name, str(value.type)) for node in shown for value in node.outputs]
    rows += [("output", name, str(value.type)) for name, value in graph.outputs.items()]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    lines += [f"  {kind:<{widths[0]}}  {name:<{widths[1]}}  {type}" for kind, name, type in rows]
    if len(shown) < len(graph.nodes):
        lines.append(f"  and {len(graph.nodes) - len(shown)} nodes in the later iterations of repeats")
    return "\n".join(lines)


def show_passes(graph: Graph, target: str, passes: Iterable[Pass]) -> None:
    """Print the graph after each pass as it ends, so that an error follows the last graph that was made."""
    text = graph_text(graph)
    for step in passes:
        heading = f"== {target}: {step.__name__}"
        try:
            graph = step(graph)
        except GraphcError:
            print(f"{heading} refuses the graph", flush=True)
            raise
        before, text = text, graph_text(graph)
        print(f"{heading} changes nothing" if text == before else f"{heading}\n{text}", flush=True)


def division(graph: Graph) -> str:
    """What tensor parallelism makes of it. Raises GraphcError if it cannot be divided so."""
    found = plan(graph)

    def each(declared: Mapping[str, Declaration]) -> str:
        own = found.own_bytes(declared, graph.ranks)
        return f"{sum(own.values()) / 1e6:,.1f} of {sum(declared[name].type.nbytes({}) for name in own) / 1e6:,.1f} MB"

    held = f"{each(graph.weights)} of weights" + (f" and {each(graph.state)} of state" if graph.state else "")
    marked = [found.shardings.get(name) for name, d in graph.declarations().items() if d.shard is not None]
    if holders := sorted({n for one in marked for n in (one.copies if one else [graph.ranks])} - {1}):
        held += f"; {' or '.join(map(str, holders))} ranks hold each key and value head"
    sums = sum(step.summed for step in found.work.values())
    gathered = [name for name in found.shardings if name in found.gathered]
    collectives = f"{sums} all-reduce(s), {len(gathered)} all-gather(s)" + f": {listing(gathered)}" * bool(gathered)
    return f"on {graph.ranks} ranks: each holds {held}; {collectives}"
