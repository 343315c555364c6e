"""A mistake in a spec gets its file, line and column, the line itself, the cause, and a suggestion."""

import pytest

import graphc
from graphc.compiler.ops import OPS
from graphc.compiler.ops.contract.cases import Rejects

GOOD = """\
graphc: 1
params: {width: 8, depth: 2}
dims: {batch: 3}
inputs:
  x: [batch, width]
weights:
  gain: {shape: [width], dtype: default}
graphs:
  block:
    inputs: {h: [batch, width]}
    nodes:
      - {op: relu, in: h, out: r}
    outputs: [r]
nodes:
  - {op: rms_norm, in: [x, gain], out: normed, eps: 1e-6}
  - {call: block, name: blocks, repeat: depth, in: normed, out: y}
outputs: [y]
"""

# What is replaced, by what, the text that the column must point at, and a piece of the message.
MISTAKES = [
    ("graphc: 1", "graphc: 2", "2", "reads version 1"),
    ("weights:", "wieghts:", "wieghts", "did you mean 'weights'"),
    ("dtype: default", "dtpye: default", "dtpye", "did you mean 'dtype'"),
    ("dtype: default", "dtype: flaot16", "flaot16", "did you mean 'float16'"),
    ("op: rms_norm", "op: rmsnorm", "rmsnorm", "did you mean 'rms_norm'"),
    ("eps: 1e-6", "epsilon: 1e-6", "epsilon", "did you mean 'eps'"),
    ("eps: 1e-6", "eps: -1", "-1", "at least 0"),
    ("eps: 1e-6", "eps: batch", "batch", "free at run time"),
    ("[x, gain]", "[x, gian]", "gian", "did you mean 'gain'"),
    ("[x, gain]", "[x]", "[x]", "takes [x, weight]"),
    ("[x, gain]", "[y, gain]", "y,", "read before it is written"),
    ("x: [batch, width]", "x: [batch, widht]", "widht", "did you mean 'width'"),
    ("x: [batch, width]", "x: [-1, width]", "-1", "a name under dims"),
    ("x: [batch, width]", "x: [batch, width / 3]", "width / 3", "whole number"),
    ("x: [batch, width]", "x: [batch, __import__('os')]", "__import__", "is not allowed"),
    ("shape: [width]", "shape: [batch]", "batch", "fixed sizes"),
    ("out: normed", "out: x", "x, eps", "already defined"),
    ("out: normed", "out: width", "width", "shares its name with a param"),
    ("out: normed", "out: __metadata__", "__metadata__", "reserved by .safetensors"),
    ("call: block", "call: blok", "blok", "did you mean 'block'"),
    ("call: block", "call: gone.yaml", "gone.yaml", "there is no file"),
    ("repeat: depth", "repeat: -1", "-1", "repeat must be"),
    ("in: h,", "in: x,", "x,", "sees only its own"),
    ("{op: relu, in: h", "{call: block, in: h", "block", "in a cycle"),
    ("width: 8", "width: 2 * width", "2 * width", "in a cycle"),
    ("width: 8, depth: 2", "width: 8, width: 2", "width: 2", "duplicate key"),
    ("outputs: [y]", "outputs: [z]", "z", "unknown tensor 'z'"),
    ("  x: [batch", "\tx: [batch", "\t", "not tabs"),
]


@pytest.mark.parametrize(("old", "new", "pointed", "cause"), MISTAKES, ids=[mistake[1] for mistake in MISTAKES])
def test_a_mistake_is_placed_and_explained(tmp_path, old, new, pointed, cause):
    assert GOOD.count(old) == 1
    text, path = GOOD.replace(old, new), tmp_path / "model.yaml"
    path.write_text(text)
    with pytest.raises(graphc.GraphcError) as raised:
        graphc.load(path)
    line = GOOD[: GOOD.index(old)].count("\n") + 1
    head, excerpt, marks = str(raised.value).splitlines()
    assert head.startswith(f"{path}:{line}:") and cause in head
    column, written = int(head.split(":")[2]), text.splitlines()[line - 1]
    assert written[column - 1 :].startswith(pointed)
    assert excerpt.endswith(written.replace("\t", " ")) and marks.index("^") == len(excerpt) - len(written) + column - 1


def test_a_shape_error_points_at_the_operand(tmp_path):
    (tmp_path / "model.yaml").write_text(GOOD.replace("shape: [width]", "shape: [5]"))
    with pytest.raises(graphc.GraphcError, match=r"model.yaml:15:28: rms_norm 'normed': weight has shape \[5\]"):
        graphc.load(tmp_path / "model.yaml")


def test_a_mistake_in_a_called_file_names_that_file(tmp_path):
    (tmp_path / "part.yaml").write_text("graphc: 1\ninputs: {a: [2]}\nnodes: [{op: rellu, in: a, out: b}]\noutputs: b")
    (tmp_path / "m.yaml").write_text(
        "graphc: 1\ninputs: {x: [2]}\nnodes: [{call: part.yaml, in: x, out: y}]\noutputs: y"
    )
    with pytest.raises(graphc.GraphcError, match=r"part.yaml:3:14: unknown op 'rellu'; did you mean 'relu'"):
        graphc.load(tmp_path / "m.yaml")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("lenet",), "did you mean 'lenet5'"),
        (("mlp", {"hiden": 3}), "did you mean 'hidden'"),
        (("mlp", {"hidden": "3 +"}), "in the value given for 'hidden'"),
        (("mlp", {"batch": 0}), "at least 1"),
        (("mlp", {}, "fp17"), "unknown dtype"),
        (({"graphc": 1, "nodes": [{"op": "relu", "in": "x", "out": "y"}], "outputs": ["y"]},), r"\['nodes'\]\[0\]"),
        ((7,), "a spec is a path"),
    ],
)
def test_a_mistake_outside_a_file(arguments, cause):
    with pytest.raises(graphc.GraphcError, match=cause):
        graphc.load(*arguments)


REJECTS = {f"{name}:{case}": (name, case) for name, op in OPS.items() for case in op.cases if isinstance(case, Rejects)}


@pytest.mark.parametrize("name", REJECTS)
def test_each_op_rejects_what_its_cases_say(name):
    op, case = REJECTS[name]
    with pytest.raises(graphc.GraphcError) as raised:
        graphc.load(case.spec(op))
    assert case.error in str(raised.value)
