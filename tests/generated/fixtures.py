"""Stored specs for the ops, attributes and words that no stored spec uses yet. A stored spec never changes.

A *use* is an op, one of its attributes, or one of an attribute's words: `pad`, `pad.mode`, `pad.mode = reflect`.
"""

import itertools
import shutil
import tempfile
import typing
from pathlib import Path

import torch
from conformance.cases import CASES, cases_of
from safetensors.torch import load_file, save_file
from support import ROOT, golden, sampled

import graphc
from graphc.compiler.ops import OPS
from graphc.compiler.spec.text import source
from graphc.compiler.spec.text.layout import as_yaml

FIXTURES = ROOT / "tests" / "fixtures"
HEADER = "# `make generated` stored this spec from one of the op's cases. Never change it or the files beside it.\n"


def stored_specs(root):
    """The folders that hold a spec and its tensors. Those in `ops/` are generated."""
    return sorted([*root.glob("version_*"), *root.glob("ops/*")])


def check(folder):
    """The golden and the torch target give the folder's stored outputs."""
    graph = graphc.load(folder / "model.yaml")
    inputs, weights, expected = (load_file(folder / f"{name}.safetensors") for name in ("inputs", "weights", "outputs"))
    model, truth = graphc.compile(graph, "torch", weights=weights), golden(graph, inputs, weights)
    model.state.update({name: inputs[name] for name in graph.state if name in inputs})
    actual = {**model(**{name: inputs[name] for name in graph.inputs}), **model.state}
    assert actual.keys() == expected.keys()
    for name, right in expected.items():
        torch.testing.assert_close(truth[name].to(right.dtype), right, rtol=1e-9, atol=1e-12, msg=name)
        torch.testing.assert_close(actual[name].to(right.dtype), right, rtol=1e-5, atol=1e-5, msg=name)


def missing_uses(root):
    """For each op, the uses that no stored spec has."""
    found = set()
    for folder in stored_specs(root):
        files = [source.read(path).data for path in folder.glob("*.yaml")]
        graphs = [graph for file in files for graph in (file, *file.get("graphs", {}).values())]
        found |= _uses(graphs, graphc.load(folder / "model.yaml"))
    return {name: missing for name, op in OPS.items() if (missing := _possible_uses(op) - found)}


def _possible_uses(op):
    fields = op.model_fields
    words = {f"{op.name}.{key} = {word}" for key, field in fields.items() for word in _words(field.annotation)}
    return {op.name, *(f"{op.name}.{key}" for key in fields if key not in op.internal), *words}


def _words(annotation):
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is typing.Literal else [w for part in parts for w in _words(part)]


def _uses(written_graphs, graph):
    """An attribute counts where a spec writes it. A word also counts where it is the default."""
    written = [node for each in written_graphs for node in each["nodes"] if "op" in node]
    words = {f"{n.op.name}.{key} = {value}" for n in graph.nodes for key, value in n.op if isinstance(value, str | int)}
    return {node["op"] for node in written} | {f"{node['op']}.{key}" for node in written for key in node} | words


def store_missing(root):
    """Gives the new folders, and a message for each op whose cases leave a use out."""
    folders, problems = [], []
    for name, missing in missing_uses(root).items():
        graphs = {case: graphc.load(CASES[case]) for case in cases_of(name)}
        uses, failures = {case: _uses([CASES[case]], graph) for case, graph in graphs.items()}, []
        while useful := [case for case in uses if uses[case] & missing]:
            case = min(useful, key=lambda case: (-len(uses[case] & missing), _size(graphs[case])))
            covered = uses.pop(case)
            try:
                folders.append(_store(root / "ops", name, CASES[case]))
                missing -= covered
            except (AssertionError, graphc.GraphcError) as error:
                failures.append(f"\n  {case} was not stored, since torch does not give the golden's values: {error}")
        if missing:
            advice = "".join(failures) or f" Add a Case that does to {OPS[name].__name__}.cases."
            problems.append(f"no stored spec and no usable case of {name} has {', '.join(sorted(missing))}.{advice}")
    return folders, problems


def _size(graph):
    values = [*(declared.value for declared in graph.declarations().values()), *graph.computed()]
    return sum(value.type.nbytes(graph.dims) for value in values)


def _store(parent, name, spec):
    """The folder appears only once it passes `check`, since it may never change afterwards."""
    with tempfile.TemporaryDirectory() as staging:
        folder = Path(staging, "spec")
        folder.mkdir()
        (folder / "model.yaml").write_text(HEADER + as_yaml(spec), encoding="utf-8")
        graph = graphc.load(folder / "model.yaml")
        inputs, weights = sampled(graph)
        results = golden(graph, inputs, weights)
        outputs = {name: results[name] for name in (*graph.outputs, *graph.state)}
        for kind, tensors in (("inputs", inputs), ("weights", weights), ("outputs", outputs)):
            own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            save_file(own, folder / f"{kind}.safetensors")
        check(folder)
        place = next(path for number in itertools.count(1) if not (path := parent / f"{name}_{number}").exists())
        return shutil.copytree(folder, place)
