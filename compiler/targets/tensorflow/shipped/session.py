"""Runs the exported file in a graph and a session of its own, which leaves TensorFlow's global mode alone."""

import csv
import tempfile
from collections.abc import Callable, Mapping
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
    (saved,) = SavedModel.FromString((folder / "saved_model" / "saved_model.pb").read_bytes()).meta_graphs
    session = open_session(saved.graph_def, device)
    checkpoint = str(folder / "saved_model" / "variables" / "variables")
    session.run(saved.saver_def.restore_op_name, {saved.saver_def.filename_tensor_name: checkpoint})
    return {
        name: function(session, *({key: x.name for key, x in side.items()} for side in (ends.inputs, ends.outputs)))
        for name, ends in saved.signature_def.items()
    }


def _listed(folder: Path, side: str) -> dict[str, str]:
    """The tensor of each input or output, by its name in the spec."""
    with open(folder / f"{side}_tensors.csv", newline="", encoding="utf-8") as file:
        tensors = [row["name"] for row in csv.DictReader(file)]
    return dict(zip(Manifest.read(HERE).data[f"{side}s"], tensors, strict=True))


def load(export: Callable[[Arrays, str], Path], weights: Arrays, state: Arrays, device: str) -> Run:
    with tempfile.TemporaryDirectory(prefix="graphc-tensorflow-") as folder:
        export(weights, folder)
        functions = open_model(folder, device)
    if not state:
        return functions["serving_default"]
    names = list(Manifest.read(HERE).outputs)

    def run(inputs: Arrays) -> Arrays:
        functions["set_state"](state)  # the caller may have changed it
        served = functions["serving_default"](inputs)
        outputs = {name: served[name].copy() for name in names}  # one may be a view of the state's old value
        for name, array in functions["get_state"]({}).items():
            state[name][...] = array
        return outputs

    return run
