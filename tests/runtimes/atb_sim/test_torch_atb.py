"""The front for `torch_atb`: typed params, operations that take lists, and the two builders."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT

from graphc.runtimes.atb_sim import (
    AtbRefusalError,
    AtbUncheckedError,
    AtbWarning,
    NotSimulatedError,
    run_script,
    simulated,
)


@pytest.fixture
def atb():
    with simulated():
        import torch_atb

        yield torch_atb


def elewise(atb, kind):
    return atb.Operation(atb.ElewiseParam(elewise_type=atb.ElewiseParam.ElewiseType[f"ELEWISE_{kind}"]))


def ones(*shape):
    return torch.ones(shape).half().npu()


def negations(atb, count, inputs=("x",)):
    graph = atb.GraphBuilder("negations").set_input_output(inputs, [f"t{count}"])
    for index in range(count):
        graph.add_operation(elewise(atb, "NEG"), [f"t{index}" if index else "x"], [f"t{index + 1}"])
    return graph.build()


def test_a_hand_written_program_runs(capsys):
    assert run_script(ROOT / "examples/mlp_torch_atb.py", []) == 0
    assert "agrees" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("atb.LinearParam(hasBias=False)", TypeError, "no field 'hasBias'"),
        ("setattr(atb.LinearParam(), 'hasBias', False)", AttributeError, "no field 'hasBias'"),
        ("atb.PagedAttentionParam(mla_v_head_size=512)", TypeError, "no field"),
        ("atb.ElewiseParam(elewise_type='ELEWISE_ADD')", TypeError, "must be a ElewiseType"),
        ("atb.PagedAttentionParam(mask_type=atb.SelfAttentionParam.MaskType.MASK_TYPE_NORM)", TypeError, "mask_type"),
        ("atb.GatherParam(axis=1.0)", TypeError, "must be an int"),
        ("atb.SoftmaxParam(axes=1)", TypeError, "must be a list"),
        ("atb.LinearParam(has_bias='no')", TypeError, "must be a bool"),
        ("atb.SortParam", AttributeError, "SortParam"),
        ("atb.ReduceParam", AttributeError, "ReduceParam"),
        ("atb.CumsumParam(axes=[0])", NotSimulatedError, "CumsumParam"),
        ("atb.Operation(atb.ElewiseParam())", AtbRefusalError, "ELEWISE_UNDEFINED"),
        ("atb.Operation(atb.ElewiseParam.MulsParam())", TypeError, "the param of an operation"),
        ("atb.Operation(atb.ActivationParam(atb.ACTIVATION_FASTER_GELU_FORWARD))", NotSimulatedError, "FASTER"),
        ("atb.Operation(atb.AllReduceParam())", AtbRefusalError, "rank < rank_size"),
        ("atb.Operation(atb.AllGatherParam(rank_size=2))", AtbRefusalError, "number of devices"),
        ("atb.Operation(atb.AllGatherParam(rank_size=1, rank_table_file='absent'))", AtbRefusalError, "not exist"),
        ("elewise(atb, 'ADD').forward([ones(2)])", AtbRefusalError, "takes 2 tensors"),
        ("elewise(atb, 'NEG').forward(ones(2))", TypeError, "must be a list"),
        ("elewise(atb, 'NEG').forward([ones(2).cpu()])", AtbUncheckedError, "input 0 is a CPU tensor"),
        ("elewise(atb, 'NEG').forward([ones(1, 1, 1, 1, 2).view(2)])", AtbRefusalError, "NCDHW"),
        ("atb.GraphBuilder('g').add_operation(atb.LinearParam(), [], [])", TypeError, "takes an Operation"),
        ("atb.GraphBuilder('g').reshape('x', 'y', lambda shape: shape)", TypeError, "second argument"),
        ("atb.GraphBuilder('g').set_input_output(inputs=['x'], outputs=['y'])", TypeError, "positional"),
        ("atb.GraphBuilder('g').reshape('x', list, 'y').set_input_output([], [])", AtbUncheckedError, "first"),
        ("atb.GraphBuilder('g').set_input_output(['x'], ['y']).build()", AtbRefusalError, "no node writes"),
        ("negations(atb, 257).forward([ones(2)])", AtbRefusalError, "256 nodes"),
        ("negations(atb, 258)", AtbRefusalError, "256 internal"),
        ("atb.Builder('g').add_node([], atb.PagedAttentionParam())", TypeError, "wrap it"),
        ("atb.Builder('g').add_node(['x'], elewise(atb, 'NEG')).get_output(1)", IndexError, "no output 1"),
        ("atb.Builder('g').mark_output('x')", AtbRefusalError, "not the output of a node"),
    ],
)
def test_what_the_module_refuses(atb, source, error, message):
    with pytest.raises(error, match=message):
        eval(source)


def test_params_are_copied_as_structs_are(atb):
    muls = atb.ElewiseParam.MulsParam(var_attr=2)
    param = atb.ElewiseParam(atb.ElewiseParam.ElewiseType.ELEWISE_MULS, muls_param=muls)
    muls.var_attr = 9
    twice = atb.Operation(param)
    param.muls_param.var_attr = 3
    assert [op.forward([ones(1)])[0].item() for op in (twice, atb.Operation(param))] == [2, 3]
    assert atb.ElewiseParam().muls_param.var_attr == 0
    softmax = atb.SoftmaxParam(axes=[0])
    softmax.axes.append(1)
    assert softmax.axes == [0] and atb.FillParam().with_mask


def test_a_builder_takes_an_operation_over(atb):
    negate = elewise(atb, "NEG")
    assert (negate.name, negate.input_num, negate.output_num) == ("ElewiseOperation", 1, 1)
    graph = atb.GraphBuilder("g").set_input_output(["x"], ["y"]).add_operation(negate, ["x"], ["y"])
    for use in (lambda: negate.forward([ones(1)]), lambda: graph.add_operation(negate, ["x"], ["z"])):
        with pytest.raises(AtbRefusalError, match="taken this Operation over"):
            use()
    with pytest.raises(AtbUncheckedError, match="crashes"):
        _ = negate.name
    assert graph.build().forward([ones(1)])[0].item() == -1
    with pytest.raises(AtbUncheckedError, match="build is called once"):
        graph.build()


def test_a_nested_graph_takes_64_inputs(atb):
    def nested(count):
        names = ["x", *map(str, range(count - 1))]
        outer = atb.GraphBuilder("outer").set_input_output(names, ["y"])
        return outer.add_operation(negations(atb, 1, names), names, ["y"]).build()

    assert nested(64).forward([ones(1)] * 64)[0].item() == -1
    with pytest.raises(AtbUncheckedError, match="at most 64 inputs"):
        nested(65)


def test_lengths_are_a_cpu_tensor(atb):
    param = atb.SelfAttentionParam(head_num=1, calc_type=atb.SelfAttentionParam.CalcType.PA_ENCODER)
    v, lengths = torch.arange(3.0).view(3, 1, 1).expand(3, 1, 16).half().npu(), torch.tensor([2, 1]).int()
    (y,) = atb.Operation(param).forward([ones(3, 1, 16), ones(3, 1, 16), v, lengths])
    assert y[:, 0, 0].tolist() == [0.5, 0.5, 2]
    with pytest.raises(AtbRefusalError, match="CPU tensor in torch_atb"):
        atb.Operation(param).forward([v, v, v, lengths.npu()])


def test_only_a_graph_builder_updates_a_cache(atb):
    caches, names = [ones(1, 2, 1, 16) * 0 for _ in "kv"], ["k", "v", "k_cache", "v_cache", "slots"]
    tensors = [ones(1, 1, 16), ones(1, 1, 16), *caches, torch.tensor([1]).int().npu()]
    with pytest.warns(AtbWarning, match="the same tensor"):
        new, _ = atb.Operation(atb.ReshapeAndCacheParam()).forward(tensors)
    assert new[0, 0].isnan().all() and new[0, 1].eq(1).all() and not caches[0].any()
    graph = atb.GraphBuilder("g").set_input_output(names, ["y"])
    graph.add_operation(atb.Operation(atb.ReshapeAndCacheParam()), names, names[2:4])
    graph.add_operation(elewise(atb, "NEG"), ["k"], ["y"]).build().forward(tensors)
    assert caches[0][0, :, 0, 0].tolist() == [0, 1]


def test_the_builder_that_names_its_outputs(atb):
    builder = atb.Builder("g")
    x, y = builder.add_input("x"), builder.add_input("y")
    negated = builder.add_node([x], elewise(atb, "NEG")).get_output(0)
    builder.reshape(negated, lambda shape: [1, shape[0] * shape[1]], "row")
    product = builder.add_node(["row", y], atb.LinearParam(has_bias=False)).get_output(0)
    builder.mark_output(product)
    builder.mark_output(negated)
    with pytest.raises(AtbUncheckedError, match="read twice"):
        builder.add_node(["row"], elewise(atb, "NEG"))
    with pytest.raises(AtbUncheckedError, match="misnumbers"):
        builder.add_input("z")
    results = builder.build().forward([ones(2, 2), ones(1, 4)])
    assert [result.tolist() for result in results] == [[[-4]], [[-1, -1], [-1, -1]]]


def test_an_operation_does_not_outlive_the_thread_that_first_called_it(atb):
    operation, x = elewise(atb, "NEG"), ones(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(operation.forward, [x]).result()
        operation.forward([x])
    with pytest.raises(AtbUncheckedError, match="has ended"):
        operation.forward([x])


def test_streams_come_from_acl_or_from_torch(atb):
    import acl

    (stream, status), builder = acl.rt.create_stream(), atb.Builder("g")
    builder.set_execute_streams([torch.npu.current_stream().npu_stream, stream])
    node = builder.add_node([builder.add_input("x")], elewise(atb, "NEG"))
    node.set_stream_id(1)
    builder.mark_output(node.get_output(0))
    assert builder.build().forward([ones(2)])[0].tolist() == [-1, -1]
    assert status == acl.rt.destroy_stream(stream) == 0


def test_the_int8_linear_with_a_scale_for_each_token(atb):
    param = atb.LinearParam(out_data_type=atb.ACL_FLOAT16, quant_mode=atb.LinearParam.QuantMode.PER_TOKEN)
    with pytest.raises(AtbRefusalError, match="has_bias False"):
        atb.Operation(param)
    param.has_bias = False
    x, weight = (torch.tensor(rows, dtype=torch.int8).npu() for rows in ([[1, -2], [3, 5]], [[2, 1], [0, 7], [-1, 1]]))
    scales = [torch.tensor(values).npu() for values in ([1.0, 0.5, 2.0], [1.0, 4.0])]
    assert atb.Operation(param).forward([x, weight, *scales])[0].tolist() == [[0, -7, -6], [44, 70, 16]]
    with pytest.raises(AtbRefusalError, match=r"deqScale must be float32 \[3\]"):
        atb.Operation(param).forward([x, weight, *scales[::-1]])
