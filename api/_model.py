"""`graphc.compile`, and the model that it returns."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from ._load import as_graph, origin_of
from .compiler.artifact import write_files
from .compiler.errors import GraphcError, TargetError
from .compiler.ir import Declaration, Graph
from .compiler.precision import Precision
from .compiler.spec.loader import SpecLike
from .compiler.targets import Options, get_target
from .compiler.targets.codegen.files import Files
from .golden.sample import Sampler
from .runtimes.files.hub import located
from .runtimes.files.lazy import copied, merged
from .runtimes.files.tensor_files import TensorSource, read_tensors
from .runtimes.ranks import require_devices
from .runtimes.ranks.session import Pool, RankSession
from .runtimes.session import Session
from .verifier.data.binding import Checkpoint
from .verifier.data.variants import save_declared


class Model:
    """A compiled graph, made by `graphc.compile`. Call it with the inputs by name to get a dict of torch tensors."""

    def __init__(
        self, graph: Graph, session: Session | RankSession, device: str, source: Mapping[str, Any] | None
    ) -> None:
        self._graph, self._session, self._source = graph, session, source
        self._call = session.__call__  # as in `Session`, a bound method is the fastest to call
        self.target: str = session.manifest.data["target"]
        self.device = device
        self.simulated = session.simulated
        self.tensor_parallel = graph.ranks

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Tensor]:
        if inputs is not None and not isinstance(inputs, Mapping):
            raise GraphcError(f"pass the inputs by name: {', '.join(self._graph.inputs)}")
        try:
            return self._call({**inputs, **named} if inputs else named)
        except GraphcError:
            raise
        except Exception as error:
            raise TargetError(f"{self.target} failed: {type(error).__name__}: {error}") from error

    @property
    def state(self) -> MutableMapping[str, Tensor]:
        """The state tensors by full name. They may be changed in place or assigned to."""
        return self._session.state

    @property
    def module(self) -> nn.Module:
        """The generated `nn.Module` of the torch target, for training. Its parameters are this model's weights."""
        if isinstance(self._session, RankSession):
            raise GraphcError("this model's modules are in the processes of its ranks; compile it for one device")
        module = getattr(self._session.run, "module", None)
        if not isinstance(module, nn.Module):
            raise GraphcError(f"only the torch target has an nn.Module, and this model is for {self.target}")
        return module

    def __repr__(self) -> str:
        place = "simulated" if self.simulated else f"on {self.device}"
        ranks = f", {self.tensor_parallel} ranks" if self.tensor_parallel > 1 else ""
        return f"<graphc.Model {self._graph.name}: {self.target}, {place}{ranks}>"


def compile(
    graph: Graph | SpecLike,
    target: str,
    weights: TensorSource | None = None,
    device: str = "cpu",
    *,
    share: Model | None = None,
    seed: int = 0,
    fuse: bool = True,
    options: Mapping[str, Any] | None = None,
    tensor_parallel: int | None = None,
    precision: Precision | None = None,
) -> Model:
    """Build the graph for the target and load it in this process.

    Without `weights`, they are those of the checkpoint that `graph` names, or else sampled from `seed`. With `share`,
    weights and state of the same names are that model's own tensors, and any other weight comes from its checkpoint.

    With `tensor_parallel`, it runs on that many ranks: processes that end with the model, or with the last that shares
    them. By default it has as many as `share`. `precision` is as in `load`.
    """
    device = str(device)  # it may be a torch.device
    ranks = share.tensor_parallel if share is not None and tensor_parallel is None else tensor_parallel
    graph = as_graph(graph, ranks, precision, with_weights=weights is None)
    if weights is None and (origin := origin_of(graph)) and (share is None or share._source is None):
        weights = origin.pretrained.weights_for_ranks() if graph.ranks > 1 else origin.pretrained.weights
    files = get_target(target).generate(graph, Options(device, fuse, settings=options or {}))
    runtime = require_devices(target, device, graph.ranks)
    source = None if weights is None else read_tensors(weights)
    their_weights, their_state = {}, {}
    if share is not None:
        if share.device != device:
            raise GraphcError(f"the shared model is on {share.device}, and this one on {device}")
        if share.tensor_parallel != graph.ranks:
            raise GraphcError(f"the shared model has {share.tensor_parallel} rank(s), and this one {graph.ranks}")
        their_weights = _common(graph.weights, share._graph.weights)
        their_state = _common(graph.state, share._graph.state)
        source = share._source if source is None else source
    own = {name: weight for name, weight in graph.weights.items() if name not in their_weights}
    found: Mapping[str, Tensor] = Sampler(graph, seed) if source is None else Checkpoint(graph, source, own)
    if graph.ranks > 1:
        shared = None if share is None else (cast(RankSession, share._session), their_weights, list(their_state))
        pool = shared[0].pool if shared else Pool(graph.ranks, device)
        return Model(graph, _on_ranks(files, pool, own, found, weights, shared), device, source)

    if source is not None and not isinstance(weights, dict):
        found = copied(found)
    shared_weights, state = {}, {}
    if share is not None and isinstance(share._session, Session):
        shared_weights = {name: share._session.weights[theirs] for name, theirs in their_weights.items()}
        state = {name: share.state[name] for name in their_state}
    folder = Path(tempfile.mkdtemp(prefix="graphc-"))
    try:
        write_files(folder, files)
        runtime.finish(folder, device)
        model = Model(graph, Session(folder, device, merged(found, shared_weights), state), device, source)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(model._session, shutil.rmtree, folder, ignore_errors=True)
    return model


def _on_ranks(
    files: Files,
    pool: Pool,
    own: Mapping[str, Declaration],
    found: Mapping[str, Tensor],
    weights: TensorSource | None,
    shared: tuple[RankSession, Mapping[str, str], Sequence[str]] | None,
) -> RankSession:
    """Each rank reads its slices from the checkpoint itself. Weights from elsewhere go through a scratch file."""
    pool.check_alive()
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=pool.folder))
    write_files(folder, files)
    names, scratch = [name for name, weight in own.items() if not weight.tied_to], folder / "weights.safetensors"
    path = None
    if weights is not None and not isinstance(weights, Mapping):
        path = located(weights).absolute()
    if isinstance(found, Checkpoint) and path is not None and (path.is_dir() or path.suffix == ".safetensors"):
        return RankSession(pool, folder, path, {name: found.place(name) for name in names}, shared)
    try:
        save_declared(scratch, found, own)
        return RankSession(pool, folder, scratch, {name: ([name], False, False) for name in names}, shared)
    finally:
        scratch.unlink(missing_ok=True)


def _common(ours: Mapping[str, Declaration], theirs: Mapping[str, Declaration]) -> dict[str, str]:
    """The names that both have, each with the name of its storage in the shared model."""
    names = [name for name in ours if name in theirs]
    for name in names:
        if ours[name].type != theirs[name].type:
            raise GraphcError(f"'{name}' is {ours[name].type} here, but {theirs[name].type} in the shared model")
    return {name: theirs[name].tied_to or name for name in names}
