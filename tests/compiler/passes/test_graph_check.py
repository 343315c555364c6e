"""The check between passes sees each kind of broken graph, and names the pass."""

from dataclasses import replace

import numpy as np
import pytest
from support.graph_check import BrokenGraphError, Checker
from support.ir_parser import parse

import graphc
from graphc.compiler.dtypes import BF16, F16, F32, I8
from graphc.compiler.ir import TensorType, Value
from graphc.compiler.passes import named
from graphc.compiler.targets import Options, get_target

TEXT = """
graph g: float32
input x: float32[2]
state s: float32[2]
constant k: float32[2] = [1.0, 2.0]
  h = add(x, k)
  s1 version of s = add(s, h)
  s2 version of s = neg(s1)
  y = mul(s2, k)
output y
update s = s2
"""
GRAPH = parse(TEXT)
H, S1, S2, Y = GRAPH.nodes


def edited(old, new):
    assert old in TEXT
    return parse(TEXT.replace(old, new))


def with_nodes(*nodes):
    return replace(GRAPH, nodes=nodes)


def reading(value):
    return with_nodes(H, S1, S2, replace(Y, inputs=(S2.outputs[0], value)))


def constant(dtype, shape, data, name="c"):
    return reading(Value(name, TensorType(dtype, shape), data=data))


BROKEN = {
    "written twice": (with_nodes(H, H, S1, S2, Y), "'h' is defined twice"),
    "two tensors of one name": (edited("  y =", "  h = neg(x)\n  y ="), "'h' is defined twice"),
    "an input is written": (edited("  y =", "  x = neg(h)\n  y ="), "'x' is defined twice"),
    "declared twice": (edited("state s", "weight x: float32[2]\nstate s"), "'x' is defined twice"),
    "declared under another name": (replace(GRAPH, inputs={"z": GRAPH.inputs["x"]}), "under the name 'z'"),
    "two constants of one name": (constant(F32, (2,), np.float32([1, 3]), "k"), "the name of two tensors"),
    "a constant named like a result": (constant(F32, (2,), np.float32([1, 3]), "h"), "the name of two tensors"),
    "a constant is written": (with_nodes(replace(H, outputs=H.inputs[1:]), S1, S2, Y), "writes the constant 'k'"),
    "out of order": (with_nodes(S1, H, S2, Y), "add 's1' reads 'h' before it is defined"),
    "an output is not computed": (with_nodes(H, S1, S2), "the output 'y' reads 'y' before it is defined"),
    "read as another type": (reading(Value("h", TensorType(F32, (1,)))), "as float32[1], but it is float32[2]"),
    "a wrong shape": (edited("h = ", "h: float32[1] = "), "gives (float32[2]), but its results are (float32[1])"),
    "a wrong dtype": (edited("y = ", "y: int32[2] = "), "gives (float32[2]), but its results are (int32[2])"),
    "a result too many": (edited("h = ", "h: float32[2], i: float32[2] = "), "are (float32[2], float32[2])"),
    "wrong operands": (constant(F16, (2,), np.float16([1, 2])), "mul 'y' does not take its operands"),
    "data of another shape": (constant(F32, (2,), np.float32([1, 2, 3])), "does not fit float32[2]"),
    "data of another dtype": (constant(F32, (2,), np.float64([1, 2])), "does not fit float32[2]"),
    "unrounded bfloat16": (constant(BF16, (2,), np.float32([1, 0.1])), "does not fit bfloat16[2]"),
    "an unrounded number": (constant(F32, (), 0.1), "does not fit float32[]"),
    "a number out of range": (constant(I8, (), 128), "does not fit int8[]"),
    "an array for a number": (constant(F32, (), np.ones((), "float32")), "does not fit float32[]"),
    "a version of no state": (edited("h = ", "h version of t = "), "there is no such state tensor"),
    "a version of another type": (edited("neg(s1)", "sum(s1)"), "there is no such state tensor"),
    "a stale update": (edited("s = s2", "s = s1"), "the last version of 's' is 's2', but it ends as 's1'"),
    "no update": (edited("update s = s2", ""), "the last version of 's' is 's2', but it ends as 's'"),
    "an update of no state": (edited("update s", "update x = h\nupdate s"), "'x' has an update"),
    "the writes are lost": (replace(edited(" version of s", ""), updates={}), "updates were ['s'], and are []"),
    "an output is renamed": (edited("output y", "output z = y"), "the outputs were (y: float32[2]), and are (z: "),
    "an output is added": (edited("output y", "output y\noutput h"), "and are (y: float32[2], h: float32[2])"),
    "an output changes its type": (edited("mul(s2, k)", "sum(s2)"), "and are (y: float32[])"),
    "an input changes its type": (edited("x: float32[2]", "x: float32[1]"), "the inputs were (x: float32[2])"),
}


def after(name, result):
    return Checker(GRAPH).around(named(name, lambda _: result))(GRAPH)


@pytest.mark.parametrize(("broken", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_graph_is_blamed_on_its_pass(broken, cause):
    with pytest.raises(BrokenGraphError, match=r"^the pass careless broke the graph: ") as raised:
        after("careless", broken)
    assert cause in str(raised.value)


def test_a_graph_that_comes_broken_is_blamed_on_no_pass():
    with pytest.raises(BrokenGraphError, match="before any pass"):
        Checker(with_nodes(S1, H, S2, Y))


def test_an_old_version_may_be_read_only_until_state_is_written_in_place():
    late = edited("mul(s2, k)", "mul(s2, s)")
    assert after("careful", late) is late
    with pytest.raises(BrokenGraphError, match="mul 'y' reads 's' after its storage is overwritten"):
        after("write_state_in_place", late)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("channels_last", "[1, 2, 3, 8] = max_pool2d(x, kernel=[2, 2], stride=[2, 2])", "[1, 4, 3, 4]"),
        ("count_from_the_end", "[1, 4, 6, 3] = slice(x, resolved=True, axis=3, start=-3)", "[1, 4, 6, 5]"),
        ("count_from_the_end", "[24, 8] = reshape(x, shape=[-1, 8])", "[23, 8]"),
    ],
)
def test_an_op_that_a_pass_gives_another_meaning_is_typed_by_that_meaning(name, right, wrong):
    def run(node):
        head = "graph g: float32\ninput x: float32[1, 4, 6, 8]"
        step = named(name, lambda _: parse(f"{head}\n  y: float32{node}"))
        Checker(parse(head)).around(step)(parse(head))

    run(right)
    with pytest.raises(BrokenGraphError, match="but its results are"):
        run(wrong + right[right.index(" = ") :])


def test_every_build_of_the_tests_is_checked():
    def reverse_nodes(graph):
        return replace(graph, nodes=graph.nodes[::-1])

    with pytest.raises(BrokenGraphError, match="the pass reverse_nodes broke the graph"):
        replace(get_target("torch"), fusions=[reverse_nodes]).generate(graphc.load("mlp"), Options())
