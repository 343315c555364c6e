"""Past a limit, a spec is refused clearly, within 5 s of CPU time and 1 GiB. At the limit it loads."""

import json
import re
from pathlib import Path

import pytest
from support import spec

import graphc
from graphc.compiler import expressions
from graphc.compiler.passes import fold
from graphc.compiler.spec import limits, schema
from graphc.compiler.targets import NAMES

CAPS = {"CPU": 5, "AS": 1 << 30}
RELU = {"op": "relu", "in": "x", "out": "y"}


def model(*nodes, **sections):
    return spec(list(nodes or [RELU]), **{"inputs": {"x": [2]}, **sections})


def graph(*nodes, **sections):
    return {"inputs": {"x": [2]}, "nodes": list(nodes or [RELU]), "outputs": ["y"], **sections}


def call(callee, source="x", out="y", **keys):
    return {"call": callee, "in": source, "out": out, **keys}


def tower(height, level):
    """Graphs of which each calls the next, as `level(name)` says."""
    graphs = {f"g{n}": graph(*level(f"g{n + 1}")) for n in range(height - 1)}
    return model(call("g0"), graphs={**graphs, f"g{height - 1}": graph()})


def bomb(first, level):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {level.replace('*', f'*a{n}')}\n" for n in range(25))


def folded(*nodes, **sections):
    return model(*nodes, {"op": "sum", "in": "c", "out": "s"}, {"op": "add", "in": ["x", "s"], "out": "y"}, **sections)


def arange(stop, out="c", **keys):
    return {"op": "arange", "stop": stop, "dtype": "default", "out": out, **keys}


REFUSED = {
    "long file": (lambda: "#" * (17 << 20), "over 16 MiB"),
    "many items": (lambda: "a: [" + "1, " * 2_000_000 + "1]", "1,000,000 items"),
    "many lines": (lambda: "- a\n" * 1_100_000, "1,000,000 items"),
    "many pairs": (lambda: "a: 1\n" * 300_000 + "a:\t1\n" * 300_000, "1,000,000 items"),
    "alias bomb": (lambda: bomb("[1]", "[*, *, *, *]"), "1,000,000 items"),
    "merge bomb": (lambda: bomb("{k: 1}", "{<<: [*, *, *, *]}"), "1,000,000 items"),
    "text bomb": (lambda: bomb("x" * 20_000, "[*, *]"), "16 MiB once its aliases"),
    "alias in itself": (lambda: "a: &a [*a]", "holds itself"),
    "merge of itself": (lambda: "a: &a {<<: *a}", "holds itself"),
    "nested by aliases": (lambda: bomb("[1]", "[[[[*]]]]"), "more than 64 deep"),
    "nested lists": (lambda: "[" * 100_000, "more than 64 deep"),
    "nested blocks": (lambda: "- " * 100_000 + "a", "more than 64 deep"),
    "nested JSON": (lambda: {"a": json.loads("[" * 70 + "]" * 70)}, "more than 64 deep"),
    "long number": (lambda: "graphc: 0x" + "f" * 900, "256 bits"),
    "longer number": (lambda: "graphc: " + "9" * 100_000, "cannot read '999"),
    "repeat": (lambda: model(call("g", repeat=10_001), graphs={"g": graph()}), "from 0 to 10,000"),
    "nested repeats": (lambda: tower(5, lambda g: [call(g, repeat=10_000)]), "200,000 nodes"),
    "repeats that vary": (
        lambda: model(call("f", repeat=10_000), graphs={"f": graph(call("g", repeat="i")), "g": graph()}),
        "once its calls are expanded",
    ),
    "calls that double": (lambda: tower(30, lambda g: [call(g, out="h"), call(g, "h")]), "once its calls are expanded"),
    "empty rounds": (
        lambda: model(
            call("f", repeat=9999),
            graphs={"f": graph(call("g", repeat=70)), "g": graph(nodes=[], outputs=["x"])},
        ),
        "600,000 tensors, nodes, calls and rounds",
    ),
    "repeated text": (
        lambda: model(call("g", repeat=9999), graphs={"g": graph({"op": "constant", "value": [1] * 9999, "out": "y"})}),
        "64 MiB of text",
    ),
    "nested calls": (lambda: tower(33, lambda g: [call(g)]), "more than 32 deep"),
    "circle of calls": (
        lambda: model(call("f"), graphs={"f": graph(call("g")), "g": graph(call("f", repeat=9999))}),
        "in a cycle: f -> g -> f",
    ),
    "circle of files": (lambda: model(call("other.json")), "in a cycle: other -> test"),
    "circle of params": (lambda: model(params={"a": "b", "b": "c + 1", "c": "a"}), "cycle: a -> b -> c -> a"),
    "chain of params": (lambda: model(params={f"p{n}": f"p{(n + 1) % 5000}" for n in range(5000)}), "chain of params"),
    "power": (lambda: model(params={"a": "9 ** 9 ** 9 ** 9"}), "too large"),
    "squares": (lambda: model(params={"p0": 3} | {f"p{n + 1}": f"p{n} * p{n}" for n in range(99)}), "too large"),
    "power of dims": (lambda: model(dims={"n": 2}, inputs={"x": ["n", "(((n + 1) ** 8) ** 8) ** 8"]}), "intricate"),
    "long expression": (lambda: model(params={"a": "1+" * 500 + "1"}), "1000 characters"),
    "nested expression": (lambda: model(params={"a": "(" * 400 + "1" + ")" * 400}), "cannot read"),
    "long name": (lambda: model(name="n" * 201), "1 to 200"),
    "long full name": (lambda: tower(9, lambda g: [call(g, name="n" * 200)]), "1,000 characters"),
    "long text": (lambda: model(params={"t": {"text": "t" * 1001}}), "1,000 characters"),
    "many dims": (lambda: model(dims={f"d{n}": 1 for n in range(65)}), "64 dims"),
    "many axes": (lambda: model(inputs={"x": [1] * 33}), "32 axes"),
    "data for a shape": (lambda: model(inputs={"x": [[0.5]] * 1000}), "32 axes, and this has 1,000"),
    "long key": (lambda: model(**{"k" * 100_000: 1}), "unknown key 'kkk"),
    "long shape": (lambda: model({**RELU, "op": "reshape", "shape": [2**200] * 20_000}), "32 axes"),
    "huge input": (lambda: model(inputs={"x": ["2 ** 200"]}), r"2 \*\* 48 elements"),
    "huge sample size": (lambda: model(dims={"n": "10 ** 9"}, inputs={"x": ["n", "n"]}), r"2 \*\* 48 elements"),
    "huge arange": (lambda: folded(arange("10 ** 30")), r"2 \*\* 48 elements"),
    "endless arange": (lambda: folded(arange(1e308, step=1e-308)), "too large"),
    "many constants": (
        lambda: model(call("g", repeat=999), graphs={"g": graph(*folded(arange("10 ** 8 + i"))["nodes"])}),
        "computed from constants alone",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_spec_past_a_limit_is_refused_under_a_cap(forked, tmp_path, name):
    content, cause = REFUSED[name][0](), REFUSED[name][1]
    file = "m.yaml" if isinstance(content, str) else "m.json"
    (tmp_path / file).write_text(content if isinstance(content, str) else json.dumps(content))
    (tmp_path / "other.json").write_text(json.dumps(model(call("m.json"), name="other")))
    ((status, printed),) = forked(f"build {file} -t torch", **CAPS)
    assert status == 2 and re.search(cause, printed), printed[-2000:]
    assert file in printed and len(printed) < 2000 and not (tmp_path / "build").exists()


@pytest.mark.parametrize("target", NAMES)
def test_a_constant_too_large_to_fold_is_not_computed_by_the_compiler(forked, tmp_path, target):
    (tmp_path / "m.json").write_text(json.dumps(folded(arange("10 ** 12"), dtype="bfloat16")))
    ((status, printed),) = forked(f"check m.json -t {target}", **CAPS)
    assert status == 0 or (status == 2 and "m.json:1:" in printed), printed


def test_a_dict_that_holds_one_list_many_times_is_held_to_the_same_limits():
    wide = deep = [1]
    for _ in range(40):
        wide, deep = [wide, wide], [[deep]]
    for value, cause in ((wide, "1,000,000 items"), (deep, "64 deep"), (1 << 20_000, "256 bits")):
        with pytest.raises(graphc.GraphcError, match=cause):
            graphc.load(model({"op": "constant", "value": value, "out": "y"}))


def test_a_spec_at_the_limits_loads():
    assert len(graphc.load(tower(32, lambda g: [call(g)])).nodes) == 1
    edges = model(name="n" * 200, params={"a": "1+" * 499 + "10"}, inputs={"x": [2**48] + [1] * 31})
    assert graphc.load(edges).outputs["y"].rank == 32


def test_a_large_first_round_does_not_stand_for_the_rest():
    """Counted as its first round, this repeat would have 300,000 nodes."""
    graphs = {"f": graph(call("g", repeat="600 if i == 0 else 1")), "g": graph()}
    assert len(graphc.load(model(call("f", repeat=500), graphs=graphs)).nodes) == 600 + 499


@pytest.mark.slow
def test_the_most_nodes_load_and_one_more_does_not():
    graphs = {"f": graph(call("g", repeat=20)), "g": graph({**RELU, "out": "h"}, {**RELU, "in": "h"})}
    assert len(graphc.load(model(call("f", repeat=5000), graphs=graphs)).nodes) == 200_000
    with pytest.raises(graphc.GraphcError, match="200,000 nodes"):
        graphc.load(model(call("f", repeat=5000), {**RELU, "out": "z"}, graphs=graphs))


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "spec.md").read_text(encoding="utf-8")
    table = page.partition("## Limits")[2].partition("\n## ")[0]
    for module in (limits, expressions, schema, fold):
        for name in (name for name in vars(module) if name.startswith("MAX_")):
            most = getattr(module, name)
            spellings = (f"{most:,}", f"{most >> 20} MiB", f"2 ** {most.bit_length() - 1}" * (most > 1 << 24))
            assert any(re.search(rf"(?<![\d,]){re.escape(s)}(?!,?\d)", table) for s in spellings if s), name
