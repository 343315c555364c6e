"""Graph rules, reshape hooks, nesting and split mode."""

import itertools

import pytest
import torch

from graphc.runtimes.atb_sim import AtbRefusalError, AtbUncheckedError, AtbWarning

OPS = {
    "neg": ("Elewise", {"elewiseType": "ELEWISE_NEG"}),
    "add": ("Elewise", {"elewiseType": "ELEWISE_ADD"}),
    "cast": ("Elewise", {"elewiseType": "ELEWISE_CAST"}),
    "split": ("Split", {}),
    "concat": ("Concat", {}),
    "attend": ("SelfAttention", {"headNum": 1, "calcType": "PA_ENCODER"}),
    "store": ("ReshapeAndCache", {"kvCacheCfg": "K_CACHE_V_BYPASS"}),
}
HOOKS = {
    "rows": lambda shape: [shape[0] // 2, 2],
    "lift": lambda shape: [1, *shape],
    "guess": lambda shape: [-1, 2],
    "shrink": lambda shape: [2],
    "deep": lambda shape: [1] * 8 + shape,
    "halve": lambda shape: [shape[0] / 2, 2],
    "moody": lambda shape, calls=itertools.count(): [[2, 2], [4]][next(calls) % 2],  # noqa: B008
}


@pytest.fixture
def declare(atb, make_op):
    """Declare a graph from `inputs > outputs; op inputs > outputs; ...`. Keywords supply operation objects."""

    def make(text, single=True, name="net", **given):
        graph = atb.GraphOperation(name)
        graph.execute_as_single = single
        graph.kept = []
        header, *lines = ([side.split() for side in line.split(">")] for line in text.split(";"))
        graph.add_input_output(*header)
        for (word, *inputs), outputs in lines:
            if word in HOOKS:
                graph.add_reshape(inputs[0], outputs[0], HOOKS[word])
            else:
                graph.kept.append(given[word] if word in given else make_op(OPS[word][0], **OPS[word][1]))
                graph.add_operation(graph.kept[-1], inputs, outputs)
        return graph

    return make


@pytest.fixture
def build(declare):
    def make(*args, **kwargs):
        graph = declare(*args, **kwargs)
        graph.build()
        return graph

    return make


def counting():
    return torch.tensor([1, 2, 3, 4]).half().npu()


def run(graph, shape=(4,), x=None):
    """Feed the same vector to every input."""
    inputs = {name: counting() if x is None else x for name in graph.input_names}
    return graph.forward(inputs, {"y": torch.empty(shape, dtype=torch.float16, device="npu")})["y"].tolist()


def names(prefix, count):
    return " ".join(f"{prefix}{index}" for index in range(count))


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("x > y; add x > y", "takes 2 inputs"),
        ("x > y; neg typo > y", "reads 'typo'"),
        ("x > y; neg t > y; neg x > t", "reads 't'"),
        ("x > y; add x y > y", "reads 'y'"),
        ("x > y z; neg x > y", "no node writes the output 'z'"),
        ("x > x; neg x > x", "also an input"),
        ("x x > y; neg x > y", "duplicate"),
        ("x > y y; neg x > y", "duplicate"),
        ("x > y; neg x > t; rows t > y", "reshape cannot be a graph output"),
        ("x > y; neg r > y; rows x > r", "reads 'r'"),
        ("x > y; neg x > t; neg t > y; neg x > t", "after its last reader"),
    ],
)
def test_build_refuses(declare, text, rule):
    graph = declare(text)
    with pytest.raises(RuntimeError, match=f"^graph 'net'.*{rule}"):
        graph.build()


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        (256, lambda count: f"{names('x', count)} > y; neg x0 > y"),
        (256, lambda count: f"x > {names('y', count)}" + "".join(f"; neg x > y{index}" for index in range(count))),
        (256, lambda count: "x > y; rows x > r; neg x > y" + "".join(f"; neg x > t{index}" for index in range(count))),
        (1024, lambda count: "x > y" + "; neg x > y" * count),
    ],
)
def test_limits_hold_in_single_mode_only(build, limit, text):
    build(text(limit))
    build(text(limit + 1), single=False)
    with pytest.raises(AtbRefusalError, match=f"at most {limit}"):
        build(text(limit + 1))


def test_more_than_256_nodes_are_built_and_cannot_be_set_up(build):
    assert run(build("x > y" + "; neg x > y" * 256)) == [-1, -2, -3, -4]
    assert run(build("x > y" + "; neg x > y" * 257, single=False)) == [-1, -2, -3, -4]
    graph = build("x > y; inner x > y", inner=build("x > y" + "; neg x > y" * 257))
    with pytest.raises(AtbRefusalError, match=r"graph 'net' > graph 'net'.*at most 256 nodes; this one has 257"):
        run(graph)


@pytest.mark.parametrize("single", [True, False])
def test_a_nested_graph_takes_64_inputs(build, single):
    def parent(count):
        return build(f"x > y; inner {'x ' * count} > y", single, inner=build(f"{names('a', count)} > b; neg a0 > b"))

    assert run(parent(64)) == [-1, -2, -3, -4]
    with pytest.raises(AtbUncheckedError, match="at most 64 inputs, weights included; this one has 65"):
        parent(65)


def test_a_nested_graph_must_not_get_an_internal_tensor_twice(build):
    text = "x > y; neg x > t; inner t t > y"
    assert run(build(text, single=False, inner=build("a b > c; add a b > c"))) == [-2, -4, -6, -8]
    with pytest.raises(AtbUncheckedError, match="internal tensor 't' as 2 of its inputs"):
        build(text, inner=build("a b > c; add a b > c"))


@pytest.mark.parametrize("single", [True, False])
def test_the_shapes_of_a_nested_graph_follow_from_its_inputs(build, monkeypatch, single):
    wanted = [1, 4]
    monkeypatch.setitem(HOOKS, "wanted", lambda shape: wanted)
    alone = build("x > y; wanted x > r; neg r > y")
    graph = build("x > y; inner x > y", single, inner=build("x > y; wanted x > r; neg r > y"))
    assert run(alone, (1, 4)) == run(graph, (1, 4)) == run(graph, (1, 4))
    wanted[:] = [2, 2]
    assert run(alone, (2, 2)) == [[-1, -2], [-3, -4]]
    with pytest.raises(AtbUncheckedError, match=r"'y' was float16 \[1, 4\] and is now float16 \[2, 2\]"):
        run(graph, (2, 2))


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.npu(),
        lambda x: x.to("npu").view(4),
        lambda x: x.npu().clone().reshape(4),
        lambda x: torch.ones(x.shape, dtype=x.dtype, device="npu").view(4),
    ],
)
def test_a_tensor_that_reached_the_device_with_rank_5(build, move):
    graph, x = build("x > y; neg x > y"), torch.ones(1, 1, 1, 2, 2).half()
    moved = move(x)
    with pytest.raises(AtbRefusalError, match="input 'x' reached the NPU with rank 5"):
        run(graph, x=moved)
    with pytest.raises(AtbRefusalError, match="weight 'x' reached the NPU with rank 5"):
        graph.set_weights({"x": moved})
    for plain in (x.view(4).npu().view(x.shape).view(4), counting().copy_(moved.view(4))):
        assert run(graph, x=plain) == [-1] * 4


@pytest.mark.parametrize("name", ["layers.0", "n" * 129, "name\n"])
def test_the_graph_name_is_checked_as_it_was_declared(declare, build, name):
    build("x > y; neg x > y", single=False, name=name)
    graph = declare("x > y; neg x > y", name=name)
    graph.op_name = "fine"
    with pytest.raises(AtbRefusalError, match="graph name"):
        graph.build()


@pytest.mark.parametrize("single", [True, False])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x unused > y; neg x > idle; add x x > y", [2, 4, 6, 8]),
        ("x > y; neg x > t; add t t > t; neg t > y; add y x > y", [3, 6, 9, 12]),
        ("x > y; neg x > t; add x x > t; neg t > y", [-2, -4, -6, -8]),
        ("x > y; rows x > r; neg r > y", [[-1, -2], [-3, -4]]),
        ("x > y; rows x > r; lift r > s; neg s > y", [[-1, -2, -3, -4]]),
        ("x > y; neg x > t; rows t > r; add t t > t; neg r > y", [[2, 4], [6, 8]]),
        ("x > y; rows t > r; add x x > r; neg t > y", [-2, -4, -6, -8]),
        ("x > y; neg x > t; rows t > x; neg x > y", [[-1, -2], [-3, -4]]),
    ],
)
def test_accepted_graphs(build, single, text, expected):
    assert run(build(text, single), torch.tensor(expected).shape) == expected


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("x > y; guess x > r; neg r > y", "not expanded"),
        ("x > y; shrink x > r; neg r > y", "element count"),
        ("x > y; deep x > r; neg r > y", "rank 1 to 8"),
        ("x > y; halve x > r; neg r > y", "sequence of ints"),
        ("x > y; moody x > r; neg r > y", "pure"),
        ("x > y; neg x > t; concat x x > t; neg t > y", "never resized"),
        ("x > y; cast x > y", "float32"),
        ("x > y; rows x > r; neg r > y", r"output 'y' must be float16 \[2, 2\]"),
        ("x > y; split x > t t; concat t t > y", "two outputs"),
    ],
)
def test_forward_refuses(build, text, rule):
    graph = build(text)
    with pytest.raises(RuntimeError, match=f"^graph 'net'.*{rule}"):
        run(graph)


@pytest.mark.parametrize(("single", "expected"), [(True, [1, 2, 3, 4]), (False, [-1, -2, -3, -4])])
def test_only_split_mode_launches_nodes_before_a_later_refusal(build, single, expected):
    x = counting()
    with pytest.raises(AtbRefusalError, match="Concat 'node'"):
        run(build("x > y; neg x > x; cast x > t; concat t t > y", single), x=x)
    assert x.tolist() == expected


def test_writes_reach_a_contiguous_input_only(build):
    graph, x = build("x > y; neg x > x; neg x > y"), counting()
    run(graph, x=x)
    run(graph, (2,), x=x[::2])
    assert x.tolist() == [-1, -2, -3, -4]


def test_a_cache_must_be_updated_under_its_own_name(build):
    inputs = {"k": counting().view(1, 1, 4), "slots": torch.ones(1).int().npu()}
    cache = torch.zeros(1, 2, 1, 4).half().npu()
    graph = build("k cache slots >; store k cache slots > cache")
    graph.set_weights({"cache": cache})
    assert graph.forward(inputs) == {}
    assert cache.flatten().tolist() == [0, 0, 0, 0, 1, 2, 3, 4]
    with pytest.raises(AtbUncheckedError, match="same tensor as input 1"):
        build("k cache slots >; store k cache slots > fresh").forward({**inputs, "cache": cache})


def test_order_of_calls(declare, build):
    with pytest.raises(RuntimeError, match="build must be called"):
        run(declare("x > y; neg x > y"))
    twice = declare("x > y; neg x > y")
    twice.add_input_output(["x"], ["y"])
    with pytest.raises(AtbUncheckedError, match="called once"):
        twice.build()
    graph = build("x > y; neg x > y")
    with pytest.raises(AtbUncheckedError, match="built once"):
        graph.build()
    graph.execute_as_single = False
    with pytest.raises(AtbUncheckedError, match="before build"):
        run(graph)


def test_an_operation_belongs_to_one_node(build, make_op):
    op = make_op("Elewise", elewiseType="ELEWISE_NEG")
    with pytest.raises(AtbUncheckedError, match="only once"):
        build("x > y; op x > t; op t > y", op=op)
    graph = build("x > y; op x > y", op=op)
    with pytest.raises(AtbUncheckedError, match="only once"):
        build("x > y; op x > y", op=op)
    assert graph.output_names == ["y"]


def test_lifetimes(build):
    single, split = build("x > y; neg x > y"), build("x > y; neg x > y", single=False)
    single.kept.clear()
    split.kept.clear()
    assert run(single) == [-1, -2, -3, -4]
    with pytest.raises(AtbUncheckedError, match="keep every operation alive"):
        run(split)
    (orphan,) = build("x > y; neg x > y").kept
    with pytest.raises(AtbUncheckedError, match="is gone"):
        orphan.forward({"in0": counting()}, {"out0": counting()})


@pytest.mark.parametrize("single", [True, False])
def test_nested_graphs_bind_by_position_and_share_memory(build, single):
    inner = build("a b > x; neg a > t; add t t > x; add x b > x")
    ignored = counting() * 100
    inner.set_weights({"b": ignored})
    assert run(build("x > y; inner x x > y", single, inner=inner)) == [-1, -2, -3, -4]
    # The output overwrites the input before its last read, as it would on the device.
    late_reader = build("a > b; neg a > b; add a b > b")
    assert run(build("x > y; neg x > y; inner y > y", single, inner=late_reader)) == [2, 4, 6, 8]


def test_nested_graphs_must_be_built_and_single(declare, build):
    unbuilt = declare("a > b; neg a > b")
    parent = declare("x > y; inner x > y", inner=unbuilt)
    unbuilt.build()
    with pytest.raises(AtbRefusalError, match="before it is added"):
        parent.build()
    with pytest.raises(AtbRefusalError, match="execute_as_single=True"):
        build("x > y; inner x > y", inner=build("a > b; neg a > b", single=False))


def test_host_copies_follow_inputs_but_not_internal_tensors(build):
    lengths = torch.tensor([1, 1]).int()
    x = counting().view(2, 1, 2)

    def attend(text):
        graph = build(text, inner=build("a n > b; attend a a a n > b"))
        return graph.forward({"x": x, "n": lengths.npu()}, {"y": torch.empty_like(x)}, {"n": lengths})["y"]

    assert torch.equal(attend("x n > y; inner x n > y"), x)
    assert torch.equal(attend("x n > y; add n n > n; inner x n > y"), x)
    with pytest.raises(AtbRefusalError, match=r"graph 'net' > graph 'net' > SelfAttention 'node'.*host copy"):
        attend("x n > y; add n n > m; inner x m > y")


@pytest.mark.parametrize(
    ("text", "rule"),
    [("x > y; neg typo > y", "reads 'typo'"), ("x > y; add x > y", "takes 2"), ("x > y; neg x > t", "no node writes")],
)
def test_split_mode_finds_bad_wiring_only_at_forward(build, text, rule):
    graph = build(text, single=False)
    with pytest.raises(RuntimeError, match=rule):
        run(graph)


def test_split_mode_cannot_run_a_node_with_more_outputs_than_inputs(build):
    with pytest.raises(IndexError, match=r"Split 'node'.*more outputs"):
        run(build("x > y; split x > a b; concat b a > y", single=False))
    padded = build("x unused > a b; split x > a b")
    assert run(build("x > y; inner x x > a b; concat b a > y", single=False, inner=padded)) == [3, 4, 1, 2]


def test_split_mode_leaks_leading_reshapes(build):
    row = [-1, -2, -3, -4]
    assert run(build("x > y; lift x > r; neg r > t; neg x > y")) == row
    assert run(build("x > y; lift x > r; add x r > t; neg x > y", single=False)) == row
    with pytest.warns(AtbWarning, match="left behind"):
        assert run(build("x > y; lift x > r; neg r > t; neg x > y", single=False), (1, 4)) == [row]
    twice = build("x > y; lift x > r; neg r > t; neg r > y", single=False)
    for _ in range(2):
        with pytest.warns(AtbWarning, match="left behind"):
            assert run(twice, (1, 1, 4)) == [[row]]
