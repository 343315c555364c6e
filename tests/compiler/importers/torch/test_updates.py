"""A module that changes what it was passed."""

import pytest
import torch
from support.importing import Function, imported
from torch import nn

import graphc


def streaming(_, x, history, count, cache, window):
    history[:, 1:].mul_(0.5).add_(x[:, :1])
    count.data += 1
    cache["keys"].T[0] = x[:, 0]
    cache["values"] = cache["values"] + x
    window.append(window.pop(0) - x)
    return history.sum(1) * count + cache["keys"].sum(1) + cache["values"].sum(1) + window[0].sum(1)


def arguments():
    first, *rest = torch.randn(6, 2, 3)
    return first, rest[0], torch.tensor(0), {"keys": rest[1], "values": rest[2]}, rest[3:]


def test_each_changed_input_is_an_output_that_carries_the_next_call():
    result, graph = imported(Function(streaming), arguments())
    changed = ["input_3.values", "input_4.0", "input_4.1", "input_1", "input_2", "input_3.keys"]
    assert sorted(graph.outputs) == sorted(["output", *(f"{name}_out" for name in changed)])
    assert next(iter(graph.outputs)) == "output"
    assert "The module changes its input 'input_1'. The output 'input_1_out' holds the new value." in result.notes

    model, (_, *kept) = graphc.compile(graph, "torch", result.weights), arguments()
    carried = dict(zip(list(graph.inputs)[1:], map(torch.clone, torch.utils._pytree.tree_leaves(kept)), strict=True))
    for x in torch.randn(3, 2, 3):
        outputs = model({"input_0": x, **carried})
        carried = {name: outputs[f"{name}_out"] for name in carried}
        torch.testing.assert_close(outputs["output"], streaming(None, x, *kept))


def test_a_program_that_only_changes_its_input():
    class Step(nn.Module):
        def forward(self, total, total_out):
            total[0] += total_out

    program = torch.export.export(Step(), (torch.randn(2, 3), torch.randn(3)))
    _, graph = imported(program)
    assert list(graph.outputs) == ["total_out_2"]


def test_a_change_that_no_output_could_hold_is_refused():
    def swapping(_, x, y):
        y.data = x * 2
        return x + y

    with pytest.raises(graphc.UnsupportedError, match=r"\.data is not imported"):
        graphc.import_model(Function(swapping), (torch.ones(2), torch.ones(2)))


def test_a_stock_encoder_with_a_padding_mask_matches_itself():
    def encode(m, x, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(5).isinf()
        return m.body(x, src_key_padding_mask=padding), m.body(x, causal, padding)

    module = Function(encode, body=nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1))
    result, _ = imported(module, (torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])))
    assert any("At padded positions" in note for note in result.notes)
    assert torch.backends.mha.get_fastpath_enabled() and not torch.are_deterministic_algorithms_enabled()
    assert not module._forward_hooks and not module.body._forward_pre_hooks


def test_a_trace_that_fails_leaves_torch_as_it_was():
    def only_in_float32(_, x):
        assert x.dtype == torch.float32
        return x.to(torch.float32) * 2

    graphc.import_model(Function(only_in_float32), torch.ones(2))
    with pytest.raises(graphc.GraphcError, match="cannot trace"):
        graphc.import_model(Function(only_in_float32), torch.ones(2).double())
    weight = nn.Parameter(torch.ones(2))
    weight.data = torch.zeros(3)
    assert weight.shape == (3,) and not torch.overrides._get_current_function_mode_stack()
