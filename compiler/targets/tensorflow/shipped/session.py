"""Runs the exported file in a graph and a session of its own, which leaves TensorFlow's global mode alone."""

import csv
import tempfile
from collections.abc import Callable, Container, Mapping
from pathlib import Path

import numpy as np
from builder import Arrays, GraphDef
from manifest import Manifest
from quiet import tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

HERE = Path(__file__).resolve().parent

v1 = tf.compat.v1
Run = Callable[[Arrays], Arrays]
Copy = Callable[[Arrays, Mapping[str, list[int]]], None]


def open_session(graph_def: GraphDef, device: str) -> tf.compat.v1.Session:
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu or cuda, and is {device}")
    if kind == "cpu":
        config, place = v1.ConfigProto(device_count={"GPU": 0}), None
    elif int(index or 0) < len(tf.config.list_physical_devices("GPU")):
        # Shapes and file names have no GPU kernels, so TensorFlow must be free to keep those on the host.
        config, place = v1.ConfigProto(allow_soft_placement=True), f"/GPU:{int(index or 0)}"
        config.gpu_options.allow_growth = True
    else:
        raise RuntimeError(f"TensorFlow sees no device {device}")
    with tf.Graph().as_default() as graph, graph.device(place):
        tf.import_graph_def(graph_def, name="")
    return v1.Session(graph=graph, config=config)


def function(session: tf.compat.v1.Session, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Run:
    """From a dict of arrays to a dict of arrays. Both arguments map keys to the names of tensors."""
    # A callable cannot fetch what it is fed, as it would have to for an output that is an input.
    with session.graph.as_default():
        fed = {name: session.graph.get_tensor_by_name(name) for name in {*inputs.values()} & {*outputs.values()}}
        outputs = {key: tf.identity(fed[name]).name if name in fed else name for key, name in outputs.items()}
    fetched = list(dict.fromkeys(outputs.values()))
    # Session.run spends longer on its arguments than a small model takes.
    call = session._make_callable_from_options(CallableOptions(feed=inputs.values(), fetch=fetched))
    places = {key: fetched.index(name) for key, name in outputs.items()}

    def run(arrays: Arrays) -> Arrays:
        results = call(*[arrays[key] for key in inputs])
        return {key: np.asarray(results[place]) for key, place in places.items()}

    return run


def open_model(folder: str | Path, device: str) -> dict[str, Run]:
    """The functions of an exported model by signature. A frozen graph has only `serving_default`."""
    folder = Path(folder)
    if (folder / "model.pb").exists():
        session = open_session(v1.GraphDef.FromString((folder / "model.pb").read_bytes()), device)
        return {"serving_default": function(session, *(_listed(folder, side) for side in ("input", "output")))}
    session, signatures = _open_saved_model(folder, device)
    return {name: function(session, *ends) for name, ends in signatures.items()}


def _open_saved_model(folder: Path, device: str) -> tuple[tf.compat.v1.Session, dict[str, list[dict[str, str]]]]:
    """The session, and the tensors that each signature takes and gives."""
    (saved,) = SavedModel.FromString((folder / "saved_model" / "saved_model.pb").read_bytes()).meta_graphs
    session = open_session(saved.graph_def, device)
    checkpoint = str(folder / "saved_model" / "variables" / "variables")
    session.run(saved.saver_def.restore_op_name, {saved.saver_def.filename_tensor_name: checkpoint})
    return session, {
        name: [{key: x.name for key, x in side.items()} for side in (ends.inputs, ends.outputs)]
        for name, ends in saved.signature_def.items()
    }


def _listed(folder: Path, side: str) -> dict[str, str]:
    """The tensor of each input or output, by its name in the spec."""
    with open(folder / f"{side}_tensors.csv", newline="", encoding="utf-8") as file:
        tensors = [row["name"] for row in csv.DictReader(file)]
    return dict(zip(Manifest.read(HERE).data[f"{side}s"], tensors, strict=True))


def _copiers(session: tf.compat.v1.Session, starts: Mapping[str, str], paged: Container[str]) -> tuple[Copy, Copy]:
    """Functions that copy the state into its variables, and out of them. Of a paged cache they copy some blocks."""
    values, blocks, writes, reads = [], [], [], []
    with session.graph.as_default():
        for name, start in starts.items():
            whole = session.graph.get_tensor_by_name(start)
            variable = next(node for node in whole.consumers() if node.type == "AssignVariableOp").inputs[0]
            values.append(value := v1.placeholder(whole.dtype))
            blocks.append(index := v1.placeholder(tf.int64, [None]))
            if name in paged:
                writes.append(tf.raw_ops.ResourceScatterNdUpdate(ref=variable, indices=index[:, None], updates=value))
                reads.append(tf.raw_ops.ResourceGatherNd(resource=variable, indices=index[:, None], dtype=whole.dtype))
            else:
                writes.append(tf.raw_ops.AssignVariableOp(resource=variable, value=value))
                reads.append(tf.raw_ops.ReadVariableOp(resource=variable, dtype=whole.dtype))
    write = session.make_callable(writes, [*blocks, *values])
    read = session.make_callable(reads, blocks)

    def copy_in(state: Arrays, chosen: Mapping[str, list[int]]) -> None:
        parts = [state[name][chosen.get(name, ...)] for name in starts]
        write(*(chosen.get(name, []) for name in starts), *parts)

    def copy_out(state: Arrays, chosen: Mapping[str, list[int]]) -> None:
        for name, part in zip(starts, read(*(chosen.get(name, []) for name in starts)), strict=True):
            state[name][chosen.get(name, ...)] = part

    return copy_in, copy_out


def load(export: Callable[[Arrays, str], Path], weights: Arrays, state: Arrays, device: str) -> Run:
    with tempfile.TemporaryDirectory(prefix="graphc-tensorflow-") as folder:
        export(weights, folder)
        if not state:
            return open_model(folder, device)["serving_default"]
        session, signatures = _open_saved_model(Path(folder), device)
    manifest, serve = Manifest.read(HERE), function(session, *signatures["serving_default"])
    copy_in, copy_out = _copiers(session, signatures["set_state"][0], manifest.paged)

    def run(inputs: Arrays) -> Arrays:
        copy_in(state, manifest.blocks(inputs))  # the caller may have changed it
        served = serve(inputs)
        outputs = {name: served[name].copy() for name in manifest.outputs}  # one may be a view of the state's old value
        copy_out(state, manifest.blocks(inputs, written=True))
        return outputs

    return run
