"""`graphc.verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ._build import as_graph
from .compiler.ir import Graph
from .compiler.precision import Precision
from .compiler.spec.loader import SpecLike
from .runtimes.files.tensor_files import TensorSource
from .runtimes.process.worker import DEFAULT_TIMEOUT
from .verifier import verify as verifier
from .verifier.report.verification import Report
from .verifier.settings import Settings


def verify(
    graph: Graph | SpecLike,
    targets: Sequence[str] | None = None,
    *,
    weights: TensorSource | None = None,
    inputs: TensorSource | None = None,
    against: TensorSource | None = None,
    rename: Mapping[str, str] | None = None,
    nodes: Sequence[str] = (),
    data: Sequence[str] = (),
    trials: int = 1,
    grad: bool = False,
    seed: int = 0,
    device: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    fuse: bool = True,
    options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    tensor_parallel: int | None = None,
    precision: Precision | None = None,
    allow_tf32: bool = False,
) -> Report:
    """Compare each target, or the tensors in `against`, with the golden: end to end, and node by node.

    With neither, every installed target that can take the graph is run. `weights` and `inputs` that are not given
    are sampled from `seed`. `rtol` and `atol` replace the yardstick. `timeout` is in seconds, for each run.

    `rename` maps patterns of names in `against` to the spec's. `data` adds variants: `small`, `large`, `ragged`, `odd`,
    `outliers` or `all`. `trials` is the number of seeds. `grad` also judges the gradients of inputs and weights.
    `nodes` holds shell-style patterns of nodes: only those are checked, and the report's `part` says so.
    `tensor_parallel` is the number of ranks that the targets run on, or that `against` came from.
    `precision` is as in `load`. `allow_tf32` accepts float32 products in TF32 or HF32 in `against`.
    """
    graph, kinds = as_graph(graph, tensor_parallel, precision), [data] if isinstance(data, str) else data
    settings = Settings.read(
        weights,
        inputs,
        seed,
        str(device),
        fuse,
        options,
        timeout,
        rtol=rtol,
        atol=atol,
        data=kinds,
        seeds=trials,
        grad=grad,
        allow_tf32=allow_tf32,
        nodes=[nodes] if isinstance(nodes, str) else nodes,
    )
    return verifier.verify(
        graph, [targets] if isinstance(targets, str) else targets, against, settings, [*(rename or {}).items()]
    )
