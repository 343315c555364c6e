"""Whole frozen graphs: Keras models, graphc's own build, and where a graph is cut."""

import functools
import shlex

import numpy as np
import pytest
import tensorflow as tf
from support import assert_verified, case, keras_models
from support.frozen import assert_matches, import_graph, kinds

import graphc

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
MODELS = {name: getattr(keras_models, name) for name in ("cnn", "unet", "text_cnn", "ranker", "encoder")}
MODELS["decoder"] = functools.partial(keras_models.encoder, causal=True)


@functools.cache
def frozen(name):
    model = keras_models.randomised(MODELS[name]())
    return model, keras_models.freeze_keras(model)


def sample(x):
    shape = [size or 7 for size in x.shape]
    return (RANDOM.normal(size=shape) if x.dtype == "float32" else RANDOM.integers(-20, 20, shape)).astype(x.dtype)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("cnn", {"transpose": 2, "conv2d": 5, "batch_norm": 2, "silu": 1, "linear": 1, "add": 2}),
        ("unet", {"transpose": 2, "conv2d": 5, "conv_transpose2d": 1, "resize": 2, "hardswish": 1, "add": 0}),
        ("text_cnn", {"transpose": 1, "conv1d": 2, "batch_norm": 1, "where": 0, "add": 0}),
        ("ranker", {"gather": 2, "linear": 2, "batch_norm": 1, "where": 0, "add": 0}),
        case("encoder", {"sdpa": 2, "layer_norm": 4}, slow=True),
        ("decoder", {"sdpa": 2, "where": 0, "layer_norm": 4, "gelu": 2, "linear": 13, "add": 4}),
    ],
)
def test_a_keras_model(tmp_path, name, counts):
    model, graph_def = frozen(name)
    imported, inputs = import_graph(tmp_path, graph_def), {x.name: sample(x) for x in model.inputs}
    arguments = list(inputs.values())
    assert_matches(imported, inputs, [model(arguments if len(arguments) > 1 else arguments[0])])
    assert {kind: kinds(imported).count(kind) for kind in counts} == counts


def test_the_command_checks_a_cnn_and_names_it_after_its_layers(tmp_path, command):
    (tmp_path / "cnn.pb").write_bytes(frozen("cnn")[1].SerializeToString())
    assert "matches the original in TensorFlow" in command("import", "cnn.pb", "-o", "cnn.yaml")
    spec = (tmp_path / "cnn.yaml").read_text()
    assert all(line in spec for line in ("image: [batch, 18, 17, 3]", "stem.weight: [8, 3, 3, 3]", "stem_bn.var: [8]"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        case(name, target, slow=(name, target) != ("cnn", "torch"))
        for name in ("cnn", "unet", "text_cnn", "decoder")
        for target in ("torch", "relay", "relax", "tensorflow", "onnx")
    ],
)
def test_it_verifies(tmp_path, verify_on, name, target):
    graph, weights = import_graph(tmp_path, frozen(name)[1])
    assert_verified(verify_on(target, graph, weights=weights))


@pytest.mark.parametrize("name", [case("ranker", slow=False), case("lenet5", slow=True)])
def test_graphc_s_own_build_comes_back(tmp_path, command, name):
    graphc.build(name, "tensorflow", tmp_path / "out")
    assert "matches the original" in command("import", "out/model.pb", "-o", "back.yaml")
    before, after = graphc.load(name), graphc.load(tmp_path / "back.yaml")
    assert (list(after.inputs), list(after.outputs)) == (list(before.inputs), list(before.outputs))
    assert after.parameter_count() == before.parameter_count()


TABLE = RANDOM.normal(size=(10, 4)).astype(np.float32)


def with_strings():
    """Words are hashed at the front, and a label is looked up at the back."""
    with tf.Graph().as_default() as graph:
        words = v1.placeholder(tf.string, [None, 3], name="words")
        ids = tf.strings.to_hash_bucket_fast(tf.strings.lower(words), 10, name="ids")
        gain = v1.placeholder_with_default(2.0, [], name="gain")
        with tf.control_dependencies([tf.debugging.assert_positive(gain)]):
            scores = tf.multiply(tf.reduce_sum(tf.gather(tf.constant(TABLE, name="table"), ids), 1), gain, "scores")
        tf.gather(["a", "b", "c", "d"], tf.argmax(scores, 1, name="best"), name="label")
    return graph.as_graph_def()


def test_the_cut_that_is_suggested_works(tmp_path, command):
    (tmp_path / "m.pbtxt").write_text(str(with_strings()))
    refusal = command("import", "m.pbtxt", "-o", "m.yaml", status=2)
    assert "StringToHashBucketFast (1 node, at ids)" in refusal
    cut = shlex.split(refusal.splitlines()[-1])
    assert cut == ["--from-tensors", "ids", "--to-tensors", "best"]
    shown = command("import", "m.pbtxt", "-o", "m.yaml", *cut)
    assert "matches the original" in shown
    assert "keep their default values, unless --input names them: gain" in shown


def test_a_cut_behind_an_op_that_tensorflow_lacks(tmp_path, command):
    graph_def = with_strings()
    next(node for node in graph_def.node if node.name == "ids").op = "OurOwnHash"
    (tmp_path / "m.pb").write_bytes(graph_def.SerializeToString())
    cut = ("import", "m.pb", "-o", "m.yaml", "--from-tensors", "ids:0", "--to-tensors", "scores:0")
    assert "add --input ids=SHAPE:DTYPE" in command(*cut, status=2)
    assert "matches the original" in command(*cut, "--input", "ids=rows,3:int64", "--input", "gain=")
    ids = np.array([[1, 9, 4]])
    imported = graphc.load(tmp_path / "m.yaml"), tmp_path / "m.safetensors"
    assert_matches(imported, {"ids": ids, "gain": 3.0}, [TABLE[ids].sum(1) * 3])
    assert list(imported[0].weights) == ["table"]


def test_the_outputs_are_read_from_a_table_that_a_spreadsheet_saved(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.negative(tf.tanh(v1.placeholder(tf.float32, [4], name="x"), "inner"), "last")
    (tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    (tmp_path / "output_tensors.csv").write_text("Outputs\nname;shape;dtype\ninner:0;[4];float32\n", "utf-16")
    assert list(graphc.import_model(tmp_path / "model.pb")[0].outputs) == ["inner"]


def test_a_constant_that_a_function_returns_is_an_output(tmp_path):
    graph_def = keras_models.freeze(lambda x: (x + 1, tf.constant(TABLE)), tf.TensorSpec([None, 4], name="x"))
    assert_matches(import_graph(tmp_path, graph_def), {"x": TABLE[:2]}, [TABLE[:2] + 1, TABLE])


def test_a_cut_inside_a_formula_is_respected(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None], name="x")
        tf.multiply(x, tf.sigmoid(x, "gate"), "y")
    imported = import_graph(tmp_path, graph.as_graph_def(), from_tensors=["gate"])
    assert_matches(imported, {"x": TABLE[0], "gate": TABLE[1]}, [TABLE[0] * TABLE[1]])


def test_example_inputs_give_the_shape_and_the_sample_sizes(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.add(v1.placeholder(tf.float32, [None, 4], name="a"), v1.placeholder(tf.float32, name="b"), "y")
    imported = import_graph(tmp_path, graph.as_graph_def(), example_inputs={"a:0": TABLE, "b": TABLE[0]})
    assert imported[0].dims == {"batch": 10}
    assert_matches(imported, {"a": TABLE[:3], "b": TABLE[4]}, [TABLE[:3] + TABLE[4]])


@pytest.mark.parametrize(("shapes", "shape"), [({}, "batch, ids_length"), ({"mask": "b,n"}, "b, n")])
def test_unknown_sizes_that_must_agree_become_one_dim(tmp_path, shapes, shape):
    with tf.Graph().as_default() as graph:
        ids, mask = v1.placeholder(tf.int64, [None, None], "ids"), v1.placeholder(tf.float32, [None, None], "mask")
        gain = v1.placeholder(tf.float32, [None, None, None], "gain")
        tf.multiply(tf.gather(TABLE, ids) * mask[..., None], gain, "y")
    imported = import_graph(tmp_path, graph.as_graph_def(), shapes=shapes)
    assert str(imported[0].inputs["gain"].type) == f"float32[{shape}, 4]"
    ids, mask, gain = np.array([[1, 9, 4]]), TABLE[:1, :3], TABLE[None, 3:6]
    assert_matches(imported, {"ids": ids, "mask": mask, "gain": gain}, [TABLE[ids] * mask[..., None] * gain])


def with_branches(training):
    """As TensorFlow 1 writes them: only a control edge holds a constant in its branch."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x, phase = v1.placeholder(tf.float32, [None, 4], "x"), v1.placeholder_with_default(training, [], "phase")
            y = tf.cond(phase, lambda: x * 2, lambda: tf.cond(phase, lambda: tf.nn.dropout(x, 0.5), lambda: x))
            tf.multiply(y, tf.cond(phase, lambda: tf.constant(5.0), lambda: tf.constant(7.0)), "y")
    finally:
        v1.enable_control_flow_v2()
    return graph.as_graph_def()


@pytest.mark.parametrize(("training", "factor"), [(False, 7), (True, 10)])
def test_a_branch_on_a_constant_is_taken(tmp_path, command, training, factor):
    assert_matches(import_graph(tmp_path, with_branches(training)), {"x": TABLE}, [TABLE * factor])
    assert "matches the original" in command("import", "graph.pb", "-o", "m.yaml")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shapes": {"phase": ""}}, "A branch is imported only"), ({"to_tensors": "cond/mul"}, "never computes cond/mul")],
)
def test_any_other_branch_is_refused(tmp_path, options, message):
    with pytest.raises(graphc.GraphcError, match=message):
        import_graph(tmp_path, with_branches(False), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to_tensors": ["score"]}, "no tensor 'score'; did you mean 'scores'"),
        ({"from_tensors": ["ids"], "to_tensors": ["scores:1"]}, "no tensor 'scores:1'"),
        ({"from_tensors": ["best"], "to_tensors": ["scores"]}, "the outputs do not depend on best"),
        ({"from_tensors": ["ids"], "shapes": {"ids": "n,4"}}, r"'ids' cannot be both \[None, 3\] and \['n', 4\]"),
        (
            {"from_tensors": ["ids"], "shapes": {"ids": "n,3:int32"}},
            "'ids' is int64 in the graph, and --input says int32",
        ),
        ({"from_tensors": ["ids"], "shapes": {"scores": "n,4"}}, "scores is not an input"),
        ({"from_tensors": ["StringLower"]}, "'StringLower'.*no dtype string"),
        ({"weights": {"table": TABLE}}, "--weights does not apply"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(graphc.GraphcError, match=message):
        import_graph(tmp_path, with_strings(), **options)


def test_a_graph_that_is_not_frozen(tmp_path):
    weight = tf.Variable(TABLE)
    traced = tf.function(lambda x: x @ weight).get_concrete_function(tf.TensorSpec([1, 10]))
    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, [1, 10]) @ v1.Variable(TABLE, name="w")
    for graph_def in (traced.graph.as_graph_def(), graph.as_graph_def()):
        with pytest.raises(graphc.GraphcError, match=r"is not frozen.*convert_variables_to_constants_v2"):
            import_graph(tmp_path, graph_def)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.pb", b"", "holds no node"),
        ("m.pb", with_strings().SerializeToString()[:-40], "damaged or cut short"),
        ("m.pbtxt", b"node { nam", "damaged or cut short"),
        ("saved_model.pb", b"", "is a SavedModel"),
        ("m.pbtxt", b'node { name: "y" op: "Relu" input: "x" }', "no node produces x"),
        ("m.pbtxt", b'node { name: "y" op: "Relu" }', "operands or attributes do not fit"),
        ("m.pbtxt", b'node {name: "x" op: "Relu" input: "x"} node {name: "y" op: "Neg" input: "x"}', "from itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_graph(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(graphc.GraphcError, match=message):
        graphc.import_model(tmp_path / name)
