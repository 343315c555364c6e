"""The Python surface: signatures, `forward`, weights and host copies."""

import pytest
import torch

from graphc.runtimes.atb_sim import AtbRefusalError, AtbUncheckedError


def npu(*values):
    return torch.tensor(values).half().npu()


@pytest.fixture
def add(make_op):
    return make_op("Elewise", elewiseType="ELEWISE_ADD")


def total(add, **inputs):
    return add.forward(inputs, {"out0": npu(0, 0)})["out0"].tolist()


def test_attributes(atb):
    op = atb.BaseOperation(op_type="Concat", op_param="{}", op_name="")
    assert (op.op_type, op.op_param, op.input_names, op.output_names) == ("Concat", "{}", ["in0", "in1"], ["out0"])
    assert isinstance(op, atb.Operation) and op.op_name.startswith("Operation_")
    op.op_name = "any name!"
    assert op.op_name == "any name!"
    with pytest.raises(AttributeError):
        op.op_type = "Split"
    graph = atb.GraphOperation()
    assert graph.execute_as_single is True
    assert graph.add_input_output(input=["x"], output=("y",)) == 0
    assert graph.add_reshape(input="x", ouput="z", func=list) == 0
    assert graph.add_operation(None, ["x"], ["y"]) == -1
    assert graph.add_operation(operation=op, input=["x", "z"], output=["y"]) == 0
    assert graph.build() is None
    assert (graph.input_names, graph.output_names) == (["x"], ["y"])
    assert atb.is_process_group_initialized() is False


@pytest.mark.parametrize(
    "call",
    [
        lambda atb, op: atb.Operation(),
        lambda atb, op: atb.BaseOperation("Concat", {}, "node"),
        lambda atb, op: atb.BaseOperation("Concat", "{}"),
        lambda atb, op: type("Forgetful", (atb.GraphOperation,), {"__init__": lambda self: None})(),
        lambda atb, op: atb.GraphOperation().add_input_output("x", ["y"]),
        lambda atb, op: atb.GraphOperation().add_operation("op", ["x"], ["y"]),
        lambda atb, op: atb.GraphOperation().add_reshape("x", output="y", func=list),
        lambda atb, op: atb.GraphOperation().add_reshape("x", "y", [2, 2]),
        lambda atb, op: op.forward([npu(1)]),
        lambda atb, op: op.forward({"in0": 1.0}),
        lambda atb, op: op.pre_input(tensors={}),
    ],
)
def test_arguments_of_the_wrong_type(atb, add, call):
    with pytest.raises(TypeError):
        call(atb, add)


def test_outputs_are_written_in_place_and_shapes_may_change(add):
    for size in (1, 3):
        x, outputs = torch.ones(size).half().npu().requires_grad_(), {"out0": torch.zeros(size).half().npu()}
        results = add.forward({"in0": x, "in1": x}, outputs)
        assert results is not outputs and results["out0"] is outputs["out0"]
        assert outputs["out0"].tolist() == [2] * size


def test_non_contiguous_tensors_are_copied(add):
    x, output = npu(1, 9, 2, 9)[::2], npu(0, 0, 0, 0)[::2]
    result = add.forward({"in0": x, "in1": x}, {"out0": output})["out0"]
    assert result.is_npu and result.tolist() == [2, 4]
    assert output.tolist() == [0, 0]


def test_bad_calls(add):
    x = npu(1, 2)
    inputs, outputs = {"in0": x, "in1": x}, {"out0": npu(0, 0)}
    for arguments in [({**inputs, "z": x}, outputs), (inputs, {"z": x}), (inputs, outputs, {"out0": x.cpu()})]:
        with pytest.raises(ValueError, match="not declared"):
            add.forward(*arguments)
    for arguments, rule in [
        ((inputs,), "never allocates"),
        (({**inputs, "in1": x.cpu()}, outputs), "input 'in1' is a host tensor"),
        ((inputs, {"out0": x.cpu()}), "output 'out0' is a host tensor"),
        (({**inputs, "in1": x[:1].expand(2**38)}, outputs), "256 GiB"),
    ]:
        with pytest.raises(AtbRefusalError, match=rule):
            add.forward(*arguments)
    longer = npu(1, 2, 3)
    with pytest.raises(AtbUncheckedError, match="coincide"):
        add.forward({"in0": longer[:2], "in1": x}, {"out0": longer[1:]})


def test_stored_tensors_win_until_replaced(add):
    add.pre_input({"in0": npu(10, 10)})
    assert total(add, in0=npu(1, 1), in1=npu(1, 2)) == [11, 12]
    add.pre_input({})
    stored = npu(0, 0)
    add.pre_output({"out0": stored})
    assert total(add, in0=npu(1, 1), in1=npu(1, 2)) == stored.tolist() == [2, 3]


def test_weights_accumulate_win_and_show_edits(add):
    first, both = npu(1, 1), npu(9, 10, 20)
    add.set_weights({"in0": first})
    add.set_weights({"in1": both[1:]})
    assert total(add, in0=npu(5, 5)) == [11, 21]
    both += 1
    assert total(add) == [12, 22]


def test_bad_weights(add):
    for weights, rule in [
        ({"w": npu(1)}, "not one of"),
        ({"in0": torch.ones(2).half()}, "host tensor"),
        ({"in0": npu(1, 2, 3)[::2]}, "contiguous"),
    ]:
        with pytest.raises(RuntimeError, match=rule):
            add.set_weights(weights)
    add.set_weights({"in0": npu(1, 2)})
    with pytest.raises(AtbUncheckedError, match="'in0' has been freed"):
        total(add, in1=npu(1, 2))


def test_bad_host_copies(add):
    x = npu(1, 2)
    inputs, outputs = {"in0": x, "in1": x}, {"out0": npu(0, 0)}
    for copy, rule in [(x.cpu().float(), "dtype"), (x, "CPU"), (x.cpu()[:1], "length"), (x.cpu() + 1, "same values")]:
        with pytest.raises(RuntimeError, match=rule):
            add.forward(inputs, outputs, {"in0": copy})
    add.set_weights({"in0": x})
    add.pre_bind({"in0": x.cpu()})
    with pytest.raises(RuntimeError, match="a weight cannot be bound"):
        total(add, in1=x)
