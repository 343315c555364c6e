"""The data that lowering gives an emitter: kernels, host tables, hooks and the program."""

import pytest
from support import SMALL, spec

import graphc
from graphc.compiler.dims import Dim, symbol
from graphc.compiler.parallel import on_ranks
from graphc.compiler.targets import Options, get_target
from graphc.compiler.targets.atb.hooks import hook_between
from graphc.compiler.targets.atb.ops import AtRunTime, Host, Kernel
from graphc.compiler.targets.atb.program import arrange
from graphc.compiler.targets.atb.spelling import TABLES, entries_source, hook_source, value_source

ATB = get_target("atb")
N, M = symbol("n"), symbol("m")


def lowered(graph):
    for step in ATB.passes(graph, Options()):
        graph = step(graph)
    return graph


def small(*nodes, outputs=("y",), **sections):
    sections = {"dtype": "float16", "dims": {"n": 3}, "inputs": {"x": ["n", 16]}, **sections}
    return graphc.load(spec(list(nodes), outputs, **sections))


def ops_of(graph, op_class):
    return [node.op for node in lowered(graph).nodes if isinstance(node.op, op_class)]


def leaves(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def test_a_kernel_holds_its_parameters_as_values():
    graph = small({"op": "rms_norm", "in": ["x", "w"], "out": "y", "eps": 1e-6}, weights={"w": [16]})
    (norm,) = ops_of(graph, Kernel)
    assert (norm.kind, norm.params) == ("RmsNorm", {"layerType": "RMS_NORM_NORM", "normParam": {"epsilon": 1e-6}})


@pytest.mark.parametrize(("name", "ranks"), [("lenet5", 1), ("llama_prefill", 2), ("llama_decode", 1)])
def test_parameters_are_numbers_words_and_markers(name, ranks):
    graph = on_ranks(graphc.load(name, SMALL[name], "float16"), ranks)
    kernels, tables = ops_of(graph, Kernel), ops_of(graph, Host)
    assert tables and all(op.kind in TABLES for op in tables)
    for op in (*kernels, *tables):
        for value in leaves(op.params):
            if isinstance(value, Dim):
                assert op.each_call
            else:
                assert isinstance(value, int | float | AtRunTime) or value.isidentifier()
    groups = {op.params["processGroup"] for op in kernels if "processGroup" in op.params}
    assert groups == ({AtRunTime.PROCESS_GROUP} if ranks > 1 else set())


@pytest.mark.parametrize(("axis", "stop", "each_call"), [(0, N, True), (1, 16, False)])
def test_a_table_is_made_on_each_call_only_if_it_has_a_free_dim(axis, stop, each_call):
    (table,) = ops_of(small({"op": "slice", "in": "x", "out": "y", "axis": axis, "step": 2}), Host)
    assert (table.kind, table.params) == ("positions", {"start": 0, "stop": stop, "step": 2})
    assert table.each_call is each_call


def test_equal_tables_are_merged_but_the_two_zeros_are_not():
    numbers = {"a": 0.0, "b": -0.0, "y": 0.0}
    nodes = [{"op": "div", "in": ["x", number], "out": name} for name, number in numbers.items()]
    assert [str(op.params["fill"]) for op in ops_of(small(*nodes, outputs=numbers), Host)] == ["0.0", "-0.0"]


def test_iterations_that_differ_in_the_sign_of_a_zero_are_two_functions():
    nodes = [{"op": "mul", "in": ["x", zero], "out": "y", "when": f"i == {i}"} for i, zero in enumerate((0.0, -0.0))]
    layer = {"inputs": {"x": ["n", 16]}, "nodes": nodes, "outputs": ["y"]}
    graph = small({"call": "layer", "repeat": 2, "in": "x", "out": "y"}, graphs={"layer": layer})
    *callees, _ = arrange(lowered(graph)).functions
    assert [str(callee.body[0].op.params["mulsParam"]["varAttr"]) for callee in callees] == ["0.0", "-0.0"]


def test_the_program_says_what_is_fed_bound_and_returned():
    attend = {"op": "sdpa", "name": "attend", "in": ["x", "x", "x"], "out": "y", "causal": True}
    program = arrange(lowered(small(attend, inputs={"x": ["n", 1, 4, 16]})))
    tables = {name: (op.kind, op.each_call) for name, (op, _) in program.tables.items()}
    assert tables == {"attend.lengths": ("full", True), "attend.causal_mask": ("causal_tile", False)}
    assert (program.fed, program.bound, program.single) == (("x", "attend.lengths"), ("attend.lengths",), True)
    assert [value.name for value in program.functions[-1].owned] == ["attend.causal_mask"]
    assert program.outputs[program.results["y"].name].shape == (4 * N, 1, 16)


@pytest.mark.parametrize(
    ("source", "view", "reads_dims"),
    [
        ((N, 8), (2 * N, 4), False),
        ((2 * N + 2, 3), (N + 1, 6), False),
        ((N, N * M), (N, N, M), False),
        ((N * M, 4), (2 * N * M, 2), False),
        ((N * M, 4), (N, M, 4), True),
    ],
)
def test_a_hook_reads_the_dims_only_if_its_source_does_not_give_them(source, view, reads_dims):
    hook, sizes = hook_between(source, view), {"n": 3, "m": 5}
    assert hook.reads_dims is reads_dims
    function = eval(hook_source(hook), {"sizes": sizes if reads_dims else {}})
    given, expected = (eval(value_source(shape), {"sizes": sizes}) for shape in (source, view))
    assert function(given) == expected


def test_parameters_are_spelt_as_python():
    params = {"a": True, "b": {"c": (1, -0.5), "d": "x, y"}, "e": {}, "f": AtRunTime.PROCESS_GROUP}
    pieces = ['"a": True', '"b": {"c": [1, -0.5]', '"d": "x, y"}', '"e": {}', '"f": process_group()']
    assert entries_source(params) == pieces
    assert value_source(params) == "{" + ", ".join(pieces) + "}"


def test_a_name_in_the_spec_asks_for_no_helper_and_no_sizes():
    name = "share(sizes[window"
    graph = small(
        {"op": "cast", "in": name, "out": "y", "to": "float16"}, inputs={name: {"shape": ["n"], "dtype": "int32"}}
    )
    source = ATB.generate(graph, Options())["model.py"]
    assert name in source and "def share" not in source and "def taps" not in source
