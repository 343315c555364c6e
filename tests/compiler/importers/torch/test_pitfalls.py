"""What torch means in its corners, and the layers that it does not write as the spec's ops."""

import math

import pytest
import torch
from support.importing import Function, imported
from torch import nn
from torch.nn import functional as F

import graphc


def assert_same(module, graph, weights, *inputs):
    outputs = graphc.compile(graph, "torch", weights)(dict(zip(graph.inputs, inputs, strict=True)))
    torch.testing.assert_close(outputs, module(*inputs), equal_nan=True)


def corners(m, x, ids):
    n = x.shape[1]
    written, crossed = x.clone(), x[:, 0].reshape(2, 2, 2).clone()
    written[..., torch.tensor([3, -4])] = x[..., :2] * 2
    crossed[:, torch.arange(2), torch.arange(2)] = 7
    crossed[:, x[0, 0, :2] > 0] = 5
    return {
        "from_the_end": x[:, 1 - n :] + x[:, -n, None],
        "rolled": x.roll(1, 1) + x.roll(-1, 1),
        "written": written,
        "crossed": crossed,
        "squared_size": x.new_ones(n**2),
        "no_part": x.split([0, 4], -1)[1],
        "diagonals": x.diagonal(1, 0, 2) * x.flip(0).diagonal(-1, 2, 0),
        "product": x[..., :3].prod(-1) + x[:, 0].prod(),
        "best": x.topk(1).values + x.topk(1, largest=False).indices,
        "one_hot": torch.zeros_like(x).scatter(2, x.argmax(2, keepdim=True), 1.0),
        "hyperbolic": x.sinh() + x.cosh() + (x + math.inf).log1p().isinf(),
        "distances": torch.cdist(x, x + 1, p=1),
        "bags": torch.stack([F.embedding_bag(ids, m.table, mode=mode) for mode in ("sum", "mean", "max")]),
        "by_the_batch": F.batch_norm(x.mT, None, None, m.table[0], m.table[1], training=True),
        "local": F.local_response_norm(x[..., None], 3, alpha=2),
        "bytes": torch.where(m.bytes[:, :4].bool() & ((x > 0).byte()[..., :1] == 0), x, 0),
        "large_for_half": x.half() / 100_000 * 1e5,
        "small_for_half": (x.half() * 1000) * 1e-8 * 30_000,
    }


def test_corners_at_another_size():
    module = Function(corners, table=nn.Parameter(torch.randn(9, 4)))
    module.register_buffer("bytes", torch.tensor([[1, 0, 255, 1, 0]], dtype=torch.uint8))
    graph, weights = graphc.import_model(module, shapes={"x": "2,n=5,4", "ids": "bags,3:int64"})
    assert_same(module, graph, weights, torch.randn(2, 7, 4), torch.randint(9, (4, 3)))


def test_a_uint8_that_could_wrap_or_select_is_refused():
    def wrapping(_, x):
        flags = (x > 0).byte()
        return (flags - 2).float(), x.byte().float()

    with pytest.raises(graphc.UnsupportedError, match=r"(?s)2 nodes.*no dtype uint8"):
        graphc.import_model(Function(wrapping), torch.randn(3))


def test_a_branch_on_sizes_and_a_result_that_is_no_tensor_are_noted():
    def branching(_, x, y):
        doubled = x * 2 if x.shape[1] % 2 == 0 and x.shape[0] < y.shape[0] else x
        return {"a.b": doubled, "a": {"b": -x}, "": y, "count": x.shape[0]}

    result, graph = imported(Function(branching), shapes={"x": "rows=2,n", "y": "more=40"})
    assert list(graph.outputs) == ["a.b", "a.b_2", "output"]
    assert result.notes == [
        "Results that are not tensors are left out: count.",
        "torch traced the model for more >= 3 and (n % 2) == 0 and rows < more; "
        "at other sizes the spec may differ from the model.",
    ]


def test_a_model_that_returns_its_cache_unasked_is_asked_not_to():
    class Decoder(nn.Module):
        config = type("Config", (), {"use_cache": True})

        def forward(self, x, past_key_values=None, use_cache=None):
            return -x if use_cache is False else (-x, object())

    free = ({0: torch.export.Dim("rows")},)
    _, graph = imported(Decoder(), torch.randn(3), dynamic_shapes=free)
    assert (list(graph.inputs), graph.dims) == (["x"], {"rows": 3})


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"shapes": ["batch", 3]}, "shapes must map each input"),
        ({"shapes": {"input": [10**11, 10**11]}}, "cannot make an example"),
        ({"example_inputs": torch.ones(2, 3), "dynamic_shapes": (7,)}, "cannot trace"),
        ({"example_inputs": torch.ones(2, 3), "weights": {"weight": "text", "bias": 1}}, 'named "weight"'),
    ],
)
def test_a_wrong_argument_is_a_graphc_error(options, says):
    with pytest.raises(graphc.GraphcError, match=says):
        graphc.import_model(nn.Linear(3, 2), **options)
