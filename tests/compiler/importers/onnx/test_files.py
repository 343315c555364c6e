"""ONNX files, their inputs, control flow and refusals."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from support.onnx_graphs import checked, model_of, ops_of, refusal, shapes_of

import graphc
from graphc._import import translated


def two_layers():
    graph = "(float[n, 40] x) => (float[n, 3] y) { a = MatMul(x, w) h = Relu(a) y = MatMul(h, v) }"
    return model_of(graph, w=(40, 30), v=(30, 3))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "net.onnx"
    path.parent.mkdir()
    onnx.save(two_layers(), path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def test_the_command_writes_a_spec_that_verifies(command, external):
    assert "onnxruntime" in command("import", external, "-o", "net.yaml")
    graph, weights = graphc.load(external.parent.parent / "net.yaml"), external.parent.parent / "net.safetensors"
    x, (w, v) = torch.randn(5, 40), (torch.tensor(numpy_helper.to_array(t)) for t in two_layers().graph.initializer)
    torch.testing.assert_close(
        graphc.compile(graph, "torch", weights)(x=x)["y"], (x @ w).relu() @ v, rtol=1e-4, atol=1e-4
    )


def test_external_data_is_found_through_the_links_of_a_hub_cache(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("net.onnx", "net.data"):
        (snapshot / name).symlink_to(external.with_name(name))
    checked(snapshot / "net.onnx")


def test_missing_and_truncated_external_data(external):
    os.truncate(external.with_name("net.data"), 5000)
    assert "net.data is cut short: it has 5000 bytes, and 'v' ends at 5160" in refusal(external)
    external.with_name("net.data").unlink()
    assert "net.data, which is missing" in refusal(external)
    assert "import the model by its path" in refusal(onnx.load(external, load_external_data=False))


def test_a_location_that_no_file_can_have(external):
    relocate(external, "n" * 5000)
    assert "which is missing" in refusal(external)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_stays_within_the_folder(external, tmp_path, way):
    outside = external.with_name("net.data").rename(tmp_path / "net.data")
    external.with_name("link").symlink_to(outside)
    relocate(external, {"parent": "../net.data", "absolute": str(outside), "link": "link"}[way])
    assert "outside the model's folder" in refusal(external)


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    model = model_of("(int64[n] ids) => (float[n, 1024] y) { y = Gather(table, ids) }")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[530_000, 1024])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    np.memmap(tmp_path / "table", np.float32, "w+", shape=(530_000, 1024))[-1] = 7
    imported = translated(tmp_path / "net.onnx", None, {}, None, (), ())
    ids = {"ids": torch.tensor([0, 529_999])}
    assert graphc.compile(imported.spec, "torch", imported.weights)(ids)["y"].sum(1).tolist() == [0, 7168]
    assert imported.original.run(ids)["y"].sum(1).tolist() == [0, 7168]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "names no opset"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (two_layers().SerializeToString()[:900], "cut short"),
    ],
    ids=["empty", "pointer", "truncated"],
)
def test_a_file_that_is_no_model(tmp_path, content, cause):
    (tmp_path / "net.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "net.onnx")


def test_a_damaged_file_never_crashes(tmp_path):
    graph = """(float[n, 2, 4, 4] x) => (float[n, 8] y) <int64[2] s = {0, -1}, int64[1] axes = {1}> {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        c = Reshape(b, s) d = ReduceMean(c, axes) e = Sub(c, d) y = Softmax<axis = 1>(e) }"""
    whole, generator = model_of(graph, w=(2, 2, 3, 3)).SerializeToString(), np.random.default_rng(0)
    refused = 0
    for place in range(0, len(whole), 2):
        (tmp_path / "net.onnx").write_bytes(whole[:place] + generator.bytes(1) + whole[place + 1 :])
        try:
            graphc.import_model(tmp_path / "net.onnx")
        except graphc.GraphcError:
            refused += 1
    assert len(whole) / 6 < refused < len(whole) / 2


@pytest.mark.parametrize(
    ("nodes", "opset", "cause"),
    [
        ("y = Relu(ghost)", 18, "no node produces 'ghost'"),
        ("a = Relu(y) y = Relu(a)", 18, "form a cycle"),
        ("y = Relu(x) y = Tanh(x)", 18, "more than one node writes 'y'"),
        ("y = Relu<alpha = 1.0>(x)", 18, "has no attribute alpha"),
        ("y = Softmax<axis = 1.0>(x)", 18, "axis must be of type INT"),
        ("y = Concat(x, x)", 18, "lacks the attribute axis"),
        ("y = Add(x)", 18, "does not take 1 inputs"),
        ("y = Add(x, x)", 6, "its version in opset 6 is not implemented"),
        ("y = Gelu(x)", 18, "its version in opset 18 is not implemented"),
        ("y = Relu(x)", 99, "has opset 99"),
        ("y = com.microsoft.Gelu<fast = 1>(x)", 18, "its attribute fast is not implemented"),
        ('y = com.microsoft.QuickGelu<alpha = "a">(x)', 18, "its alpha is missing, or of the wrong type"),
        ('y = com.microsoft.BiasGelu("", x)', 18, "its x is missing"),
        ("s = Cast<to = 7>(x) y = Reshape(x, s)", 18, "the shape must be known at import"),
        ("a = Cast<to = 2>(x) y = Cast<to = 1>(a)", 18, "no dtype uint8"),
        ("y = MaxPool<kernel_shape = [2]>(x)", 18, "does not fit"),
        ("q = SequenceConstruct(x) y = Relu(q)", 18, "is given a sequence"),
        ("q = SequenceConstruct(x) y = SequenceAt(q, q)", 18, "is given a sequence"),
        ("q = SequenceConstruct(x) r = SequenceInsert(q, q) y = ConcatFromSequence<axis = 0>(r)", 18, "a sequence"),
        ("q = SequenceConstruct(x) n = Size(x) r = SequenceInsert(q, x, n) y = SequenceAt(r, n)", 18, "out of range"),
        ("n = Size(x) none = Shape(n) f = Cast<to = 1>(none) y = Clip(x, f)", 18, "Clip (1 node, at y)"),
        ("i = Constant<value = int64[2, 1] {1, 2}>() y = ScatterND(x, i, x)", 18, "out of range"),
        ("i = Constant<value = int64[1, 1] {1}>() y = ScatterND(x, i, x)", 18, "updates must be [1]"),
        ("y = ScatterElements(x, x, x)", 18, "does not index"),
    ],
)
def test_a_bad_node_is_refused_with_its_cause(nodes, opset, cause):
    assert cause in refusal(model_of(f"(float[2] x) => (float[2] y) {{ {nodes} }}", opset))


def test_every_unsupported_op_is_in_one_message():
    nodes = "[first] a = Atan(x) b = Relu(a) [second] c = Atan(b) [third] y = local.Mine(c) unused = Det(x)"
    message = refusal(model_of(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))
    assert "Atan (2 nodes, at first, second)" in message and "local.Mine (1 node, at third)" in message
    assert "Det" not in message


def test_nodes_out_of_order():
    assert ops_of(checked(model_of("(float[n] x) => (float[n] y) { y = Tanh(a) a = Relu(x) }"))) == ["relu", "tanh"]


def test_local_functions_and_those_of_the_library():
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    leak = f"{head} Leak <slope> (a) => (b) {{ c = LeakyRelu<alpha: float = @slope>(a) b = Mish(c) }}"
    graph = "(float[n] x) => (float[n] y) { y = local.Leak<slope = 0.3>(x) }"
    assert ops_of(checked(model_of(graph, functions=leak))) == ["leaky_relu", "softplus", "tanh", "mul"]
    assert "calls itself" in refusal(
        model_of(graph, functions=f"{head} Leak <slope> (a) => (b) {{ b = local.Leak(a) }}")
    )


def function(text, opset=18, more=""):
    return f'<domain: "local", {more} opset_import: ["": {opset}, "local": 1]> {text} '


LEAK = function("Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
PASSED_ON = function("Outer <given> (a) => (b) { b = local.Leak<slope: float = @given>(a) }")


@pytest.mark.parametrize(
    ("nodes", "functions", "expected"),
    [
        ("a = local.Leak(x) y = local.Leak<slope = 0.25>(a)", LEAK, -1),
        ("a = local.Outer(x) y = local.Outer<given = 0.25>(a)", LEAK + PASSED_ON, -1),
        (
            "y = local.Leak:twice(x)",
            LEAK + function("Leak (a) => (b) { c = local.Leak(a) b = Add(c, a) }", 18, 'overload: "twice",'),
            -12,
        ),
        ("y = local.F(x)", function("F (a) => (b) { c = Neg(a) b = Relu(c) }"), 8),
        ("a = com.microsoft.Gelu(c__1) y = local.F(x, a)", function("F (a, b) => (c) { c = Add(a, b) }", 17), 8),
        ("y = local.F(x, c__1)", function("F (a, b) => (c) { d = ReduceMax<axes = [0]>(b) c = Add(a, d) }", 17), 8),
    ],
    ids=["default", "passed-on", "overload", "name", "older", "converted"],
)
def test_a_call_means_what_its_function_says(nodes, functions, expected):
    """The check runs the inlined model, so it would not see a fault here."""
    model = model_of(f"(float[1] x) => (float[1] y) <float[1] c__1 = {{16.0}}> {{ {nodes} }}", functions=functions)
    graph, weights = graphc.import_model(model)
    assert graphc.compile(graph, "torch", weights)(x=torch.tensor([-8.0]))["y"].item() == expected


def test_a_branch_is_taken_only_if_its_condition_is_known():
    def branching(shape):
        return model_of(f"""(float[{shape}] x) => (float[{shape}] y) <int64 one = {{1}}> {{
            size = Size(x) single = Equal(size, one)
            y = If(single) <then_branch = a () => (float[1] p) {{ p = Atan(x) }},
                            else_branch = b () => (float[{shape}] q) {{ q = Tanh(x) }}> }}""")

    assert ops_of(checked(branching(3))) == ["tanh"]
    assert "inside it, Atan" in refusal(branching(1))
    assert "depends on the free dims" in refusal(branching("n"))
    assert ops_of(checked(branching("n"), shapes={"x": [4]})) == ["tanh"]


def test_a_loop_of_known_length_and_sequences():
    checked(
        model_of("""(float[n, 4] x) => (float[n, 4] last, float[3, n, 4] every, float[n, 3, 1] y)
        <int64 count = {3}, bool go = {1}, int64 at = {-1}> {
        last, every = Loop(count, go, x) <body = step (int64 i, bool on, float[n, 4] a) => (on2, b, c) {
            on2 = Identity(on) f = Cast<to = 1>(i) b = Add(a, f) c = Tanh(b) }>
        parts = SplitToSequence<axis = 1>(x) end = SequenceAt(parts, at) two = SequenceConstruct(end, end)
        other = Neg(end) three = SequenceInsert(two, other, at)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(three) }""")
    )


def test_a_body_that_would_end_a_loop_without_a_condition():
    graph = """(float[2] x) => (y) <int64 count = {3}, int64 one = {1}> { y = Loop(count, "", x)
        <body = step (int64 i, bool on, float[2] a) => (more, b) { more = Less(i, one) b = Add(a, x) }> }"""
    assert "runtimes disagree" in refusal(model_of(graph))
    assert ops_of(checked(model_of(graph.replace("one = {1}", "one = {2}")))) == ["add"] * 3


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(1, 9, 2**63 - 1), (-1, -9, -(2**63)), (2, 2**63 - 1, -1), (-5, -9, -1), (-(2**63), -(2**63), -1)],
)
@pytest.mark.parametrize("size", ["4", "n"])
def test_a_slice_with_bounds_or_a_step_beyond_its_axis(start, end, step, size):
    model = model_of(f'(float[{size}] x) => (y) {{ a = Slice(x, start, end, "", step) y = Concat<axis = 0>(a, x) }}')
    for name, number in {"start": start, "end": end, "step": step}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array([number]), name))
    x, (graph, weights) = torch.arange(4.0), graphc.import_model(model)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    assert graphc.compile(graph, "torch", weights)(x=x)["y"].tolist() == expected.tolist()


def test_a_sequence_without_a_step_ends_in_zeros():
    graph = """(float[3, 2, 2] x) => (y, h, c) <int32[2] lengths = {0, 2}> {
        y, h, c = LSTM<hidden_size = 3>(x, w, r, "", lengths, first, first) }"""
    checked(model_of(graph, w=(1, 12, 2), r=(1, 12, 3), first=(1, 2, 3)))


def test_names_are_kept():
    model = model_of("(float[n, 4] x) => (float[n, 4] y, float[n, 4] x) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.output[1].name = "input.1"
    model.graph.output[0].name = model.graph.node[0].output[0] = "/head/Relu:0"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch size"
    imported = checked(model)
    assert shapes_of(imported) == {"input.1": ["batch_size", "4"]}
    assert list(graphc.load(imported.spec).outputs) == ["/head/Relu:0", "input.1"]


@pytest.mark.parametrize(
    ("inputs", "nodes", "expected"),
    [
        ("float[a, b] x, float[c, d] z", "y = Add(x, z)", [["a", "b"], ["a", "b"]]),
        ("float[?, ?] x, float[?, s] z", "y = Add(x, z)", [["batch", "s"], ["batch", "s"]]),
        ("float[n, k] x, float[5, m] z", "y = MatMul(x, z)", [["n", "5"], ["5", "m"]]),
        ("float[a] x, float[b] z, float[c] u", "j = Concat<axis = 0>(x, z) y = Mul(j, u)", [["a"], ["b"], ["a + b"]]),
        ("float[a, b] x, float[c, d] z", "s = Shape(x) y = Reshape(z, s)", [["a", "b"], ["a", "b"]]),
        (
            "float[1, 1, h] x",
            'y = MaxPool<kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER">(x)',
            [["1", "1", "2 * h_over_2"]],
        ),
    ],
)
def test_dims_are_narrowed_as_the_nodes_need(inputs, nodes, expected):
    assert list(shapes_of(checked(model_of(f"({inputs}) => (y) {{ {nodes} }}"))).values()) == expected


def test_a_dim_that_is_an_expression():
    model = model_of(
        "(float[past] x, float[n] z, float[c] u, float[d] v) => (y, v) { j = Concat<axis = 0>(x, z) y = Mul(j, u) }"
    )
    for info, text in zip(model.graph.input[2:], ("past + 1", "2*n"), strict=True):
        info.type.tensor_type.shape.dim[0].dim_param = text
    assert shapes_of(checked(model)) == {"x": ["past"], "z": ["n"], "u": ["n + past"], "v": ["2 * n"]}


def test_examples_give_the_sample_sizes_and_show_what_broadcasts():
    model = model_of("(float[a, b] x, float[c, b] z) => (y) { y = Add(x, z) }")
    imported = checked(model, (torch.randn(3, 5), np.ones((1, 5), np.float32)))
    assert imported.spec["dims"] == {"a": 3, "b": 5} and shapes_of(imported)["z"] == ["1", "b"]
    assert "c = 1" in imported.notes[0]
    assert "the example of 'z' is [3, 4]" in refusal(model, (torch.randn(3, 5), torch.randn(3, 4)))
    assert "lack 'z'" in refusal(model, {"x": torch.randn(3, 5)})


def test_sample_sizes_are_large_enough_for_every_node():
    model = model_of("(float[n, 1, s] x) => (y) { y = MaxPool<kernel_shape = [200]>(x) }")
    assert checked(model).spec["dims"] == {"n": 2, "s": 224}
    leading = model_of("(float[n] x) => (a, b, c) { a, b, c = Split<num_outputs = 3>(x) }")
    assert checked(leading).spec["dims"] == {"n": 8}


def test_a_note_tells_what_became_of_a_dim_without_a_name():
    model = model_of("(float[?, ?] x, float[?, 4] z) => (y) { a = MatMul(x, w) y = Add(a, z) }", w=(5, 4))
    assert checked(model).notes == ["The model's nodes need x_1 = 5, so the spec's inputs have those sizes."]


def test_shapes_fix_and_free_dims():
    model = model_of("(float[1, s] x) => (float[1, s] y) { y = Relu(x) }")
    imported = checked(model, shapes={"x": "rows=3,4"})
    assert shapes_of(imported) == {"x": ["rows", "4"]} and imported.spec["dims"] == {"rows": 3}
    assert "has 2 axes" in refusal(model, shapes={"x": [4]})
    assert "is float32 in the model" in refusal(model, shapes={"x": "1,4:int64"})
    assert "no input 'z'" in refusal(model, shapes={"z": [4]})
    baked = model_of("(float[1, 4] x) => (y) <int64[1] s = {4}> { y = Reshape(x, s) }")
    assert "Reshape" in refusal(baked, shapes={"x": ["n", 4]})


def test_sizes_that_pass_through_floats():
    imported = checked(
        model_of("""(float[n] x) => (y) <float half = {0.5}, int64[1] zero = {0}> {
        s = Shape(x) f = Cast<to = 1>(s) h = Mul(f, half) c = Ceil(h)
        end = Cast<to = 7>(c) y = Slice(x, zero, end) }""")
    )
    assert graphc.compile(imported.spec, "torch")(x=torch.arange(5.0))["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Div(less, two)", [-2, -1, 0, 1]),
        ("y = Mod<fmod = 1>(less, two)", [0, -1, -1, 1]),
        ("f = Cast<to = 1>(less) h = Mul(f, half) y = Cast<to = 7>(h)", [-2, -1, 0, 1]),
    ],
)
def test_a_size_that_may_be_negative_is_divided_toward_zero(nodes, expected):
    model = model_of(f"""(float[n] x) => (y, z) <int64 one = {{1}}, int64 two = {{2}}, int64 five = {{5}},
        float half = {{0.5}}> {{ size = Size(x) less = Sub(size, five) {nodes} z = Range(y, five, one) }}""")
    compiled = graphc.compile(graphc.import_model(model)[0], "torch")
    assert [compiled(x=torch.zeros(size))["z"][0].item() for size in (1, 2, 4, 8)] == expected


def test_a_graph_is_cut_for_the_spec_and_for_the_original():
    graph = """(string[n, 4] text, float[n, 2] z) => (y) {
        x = Cast<to = 1>(text) a, b = Split<axis = 1, num_outputs = 2>(x)
        h = MatMul(a, w) g = Add(h, z) y = Atan(g) }"""
    model = model_of(graph, w=(2, 2))
    assert "no dtype string" in refusal(model)
    assert shapes_of(checked(model, starts=["x"], ends=["g"])) == {"z": ["n", "2"], "x": ["n", "4"]}
    assert shapes_of(checked(model, starts=["x", "a"], ends=["h", "b"])) == {"x": ["n", "4"], "a": ["n", "2"]}
    assert "no tensor 'gg'" in refusal(model, to_tensors=["gg"])
    assert "do not depend on 'b'" in refusal(model, from_tensors=["a", "b"], to_tensors=["g"])


def test_bfloat16_weights_and_inputs():
    model = model_of("(bfloat16[n] x) => (y) { j = Concat<axis = 0>(x, w) y = Identity(j) }")
    values = np.arange(2000.0).astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    model.graph.initializer.append(numpy_helper.from_array(values, "w"))
    assert torch.equal(checked(model).weights["w"], torch.arange(2000.0).bfloat16())
