"""An op that graphc has never seen is folded, judged, blocked and sharded from its own definition alone."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, golden, spec

import graphc
from graphc.compiler.dtypes import F32, I8
from graphc.compiler.ir import TensorType
from graphc.compiler.ops import OPS, Op
from graphc.compiler.ops.contract.division import Division
from graphc.compiler.ops.contract.op import Product
from graphc.compiler.ops.contract.tensors import Accepted
from graphc.compiler.parallel import on_ranks
from graphc.compiler.passes import fold_constants
from graphc.golden import blocks, replay
from graphc.verifier.judge.ranks import divided


class Quantise(Op):
    """Each row as int8, and its float32 scale. A quotient that is near a half may be rounded either way."""

    name, operands = "quantise", ("x",)

    @property
    def decides(self):
        return True

    def infer(self, x):
        return TensorType(I8, x.shape), TensorType(F32, (x.shape[0], 1))

    def compute(self, torch, x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().to(torch.int8), scale

    def fold(self, np, x):
        scale = np.abs(x).max(-1, keepdims=True) / 127
        return np.rint(x / scale), scale

    def kernel_error(self, torch, noise, y, x):
        return None, y[1] * noise[1].step

    def _bounds(self, torch, x, margin):
        scale = self.compute(torch, x)[1]
        slack = margin + x.abs() * 4 * F32.roundoff
        return ((x - slack) / scale).round(), ((x + slack) / scale).round()

    def close_call(self, torch, y, margins, x):
        low, high = self._bounds(torch, x, margins[0])
        return torch.where(low != y[0], low, high).to(torch.int8), y[1]

    def accepts(self, torch, candidate, x):
        low, high = self._bounds(torch, x, candidate.margins[0])
        return Accepted((low <= candidate.values) & (candidate.values <= high))


class Project(Op):
    """A product under a name that no list holds."""

    name, operands = "project", ("x", "weight")

    def infer(self, x, weight):
        return x.with_axis(-1, weight.shape[0])

    def compute(self, torch, x, weight):
        return x @ weight.T

    def kernel_error(self, torch, noise, y, x, weight):
        return y.abs() * noise.step

    def as_product(self, x, weight):
        return Product(x.shape[-1], summed_axes=(-1, -1), column_axis=0)

    def divisions(self, x, weight):
        return [Division((1, 1), (None,), summed=True)]


@pytest.fixture(autouse=True)
def new_ops(monkeypatch):
    for op in (Quantise, Project):
        monkeypatch.setitem(OPS, op.name, op)


QUANTISE = {"op": "quantise", "in": "x", "out": ["q", "scale"]}


@pytest.fixture(scope="module")
def rows():
    """Half of the elements are within a rounding of the middle between two steps."""
    steps = torch.randint(-250, 250, (64, 256), generator=torch.Generator().manual_seed(0)) / 2
    steps[:, 0] = 127
    return steps * torch.linspace(0.01, 3, 64)[:, None]


def by_reciprocal(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return {"q": (x * (1 / scale)).round().to(torch.int8), "scale": scale}


def verdict(nodes, outputs, x, tensors):
    graph = graphc.load(spec(nodes, outputs, inputs={"x": list(x.shape)}))
    return graphc.verify(graph, inputs={"x": x}, against=tensors).to_dict()["results"][0]


def test_a_rounding_that_may_go_either_way_is_accepted(rows):
    honest = by_reciprocal(rows)
    assert (honest["q"] != Quantise().compute(torch, rows.double())[0]).sum() > 100
    assert verdict([QUANTISE], ["q", "scale"], rows, honest)["passed"]


@pytest.mark.parametrize(("output", "wrong"), [("q", lambda q: q - 2 * q.sign()), ("scale", lambda s: s * 1.0001)])
def test_each_output_is_judged(rows, output, wrong):
    tensors = by_reciprocal(rows)
    tensors[output][5, -1] = wrong(tensors[output][5, -1])
    assert not verdict([QUANTISE], ["q", "scale"], rows, tensors)["passed"]


def test_a_step_of_one_is_refused_away_from_a_tie(rows):
    tensors = by_reciprocal(rows)
    tensors["q"][3, 0] -= 1
    assert not verdict([QUANTISE], ["q", "scale"], rows, tensors)["passed"]


def test_the_nodes_after_such_a_rounding_allow_for_it(rows):
    back = [{"op": "cast", "in": "q", "out": "f", "to": "float32"}, {"op": "mul", "in": ["f", "scale"], "out": "y"}]
    q, scale = by_reciprocal(rows).values()
    assert verdict([QUANTISE, *back], ["y"], rows, {"y": q * scale})["passed"]
    assert not verdict([QUANTISE, *back], ["y"], rows, {"y": q * scale * 1.2})["passed"]


def test_every_output_is_folded():
    nodes = [{"op": "constant", "value": [[254, -100, 7.5]], "out": "x"}, QUANTISE]
    folded = fold_constants(graphc.load(spec(nodes, ["q", "scale"])))
    assert not folded.nodes
    assert {name: value.data.tolist() for name, value in folded.outputs.items()} == {
        "q": [[127, -50, 4]],
        "scale": [[2.0]],
    }


def projection(**weight):
    nodes = [{"op": "project", "in": ["x", "w"], "out": "y"}]
    return graphc.load(spec(nodes, inputs={"x": [3, 400]}, weights={"w": {"shape": [64, 400], **weight}}))


def test_a_new_product_gets_scaled_weights_and_is_computed_in_blocks(monkeypatch):
    graph = projection()
    whole = golden(graph)["y"]
    assert 0.7 < whole.std() < 1.4
    for limit in ("LARGE", "HUGE", "AT_ONCE"):
        monkeypatch.setattr(blocks, limit, 1000)
    assert blocks.streamable(graph) == {"w"}
    tensors = golden(graph)
    assert len(list(blocks.pieces(graph.nodes[0], [tensors["x"].double(), tensors["w"]]))) == 4
    torch.testing.assert_close(tensors["y"], tensors["x"] @ tensors["w"].T)


def test_a_new_product_gets_the_mistakes_of_partial_sums():
    (node,) = divided(on_ranks(projection(shard=1), 2)).nodes
    first, _ = replay.mistakes_of(node, {})
    x, w = torch.randn(3, 400), torch.randn(64, 400)
    assert "all-reduce is missing" in first.says
    torch.testing.assert_close(first.compute(torch, x, w), x[:, :200] @ w[:, :200].T)


OVERRIDES = {
    "def infer(self, x: TensorType, w: TensorType | None = None) -> tuple[TensorType, ...]": True,
    "def compute(self, torch: Torch, *parts: Tensor) -> Tensor": True,
    "def infer(self, x: Value) -> TensorType": False,
    "def infer(self, x: TensorType) -> list[TensorType]": False,
    "def compute(self, x: Tensor) -> Tensor": False,
    "def compute(self, torch: Torch, x: TensorType) -> Tensor": False,
    "def kernel_error(self, torch: Torch, noise: Noise, x: Value) -> Tensor": False,
    "def kernel_error(self, torch: Torch, y: Tensor, noise: Noise, x: Tensor) -> Tensor": False,
    "def decompose(self, x: Value) -> Value": False,
    "def accepts(self, torch: Torch, candidate: Candidate, x: Tensor) -> Tensor": False,
}


@pytest.mark.slow
def test_mypy_checks_an_override(tmp_path):
    (tmp_path / "graphc").mkdir()
    (tmp_path / "graphc" / "__init__.py").touch()
    (tmp_path / "graphc" / "compiler").symlink_to(ROOT / "compiler")
    lines = [
        "from graphc.compiler.ir import TensorType, Value",
        "from graphc.compiler.ops import Op",
        "from graphc.compiler.ops.contract.tensors import Candidate, Noise, Tensor, Torch",
    ]
    for number, (signature, right) in enumerate(OVERRIDES.items()):
        refused = "" if right else "  # type: ignore[override]"  # mypy reports this comment where it is needless
        lines += [f"class New{number}(Op):", f"    {signature}:{refused}", "        raise NotImplementedError"]
    (tmp_path / "new.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "new.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
