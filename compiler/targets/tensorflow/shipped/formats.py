"""Writes a traced graph with its weights: as a frozen GraphDef if it can be one, and else as a SavedModel."""

import csv
import shutil
from collections.abc import Mapping
from pathlib import Path

import builder
import numpy as np
import variables
import xla
from builder import Arrays, Forward, GraphDef, Traced
from manifest import Entries, Manifest
from quiet import tf
from safetensors.numpy import load_file

v1 = tf.compat.v1

FROZEN_BYTES = 2**31 - 2**24
"""Protobuf's limit, less room for the nodes' own descriptions."""


def export(forward: Forward, source: Path, weights: Arrays, folder: Path, use_xla: bool) -> Path:
    """`source` is the folder of the manifest and the constants."""
    manifest = Manifest.read(source)
    constants = source / "constants.safetensors"
    arrays = {**(load_file(constants) if constants.exists() else {}), **{n: weights[n] for n in manifest.weights}}
    traced = builder.trace(forward, manifest, arrays)
    if traced.state:
        variables.bind(traced, by_rows=not use_xla)  # XLA works in place by itself
    if use_xla:
        targets = [variables.UPDATED] if traced.state else []
        traced = traced._replace(graph_def=xla.compiled(traced.graph_def, traced.outputs.values(), targets))
    size = traced.graph_def.ByteSize() + sum(array.nbytes for array in traced.arrays.values())
    if traced.state or size > FROZEN_BYTES:
        path = _save(traced, manifest.state, folder / "saved_model")
    else:
        path = _freeze(traced, folder / "model.pb")
    _write_table(folder / "input_tensors.csv", traced.inputs, manifest.inputs)
    _write_table(folder / "output_tensors.csv", traced.outputs, manifest.outputs)
    return path


def _write_table(path: Path, nodes: Mapping[str, str], entries: Entries) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["index", "name", "shape", "dtype"])
        for index, (name, entry) in enumerate(entries.items()):
            shape = str(builder.static_shape(entry)).replace(" ", "")
            table.writerow([index, f"{nodes[name]}:0", shape, entry["dtype"]])


def _freeze(traced: Traced, path: Path) -> Path:
    for node in traced.graph_def.node:
        if (array := traced.arrays.get(node.name)) is not None:
            node.op, value = "Const", node.attr["value"].tensor
            value.dtype, value.tensor_content = node.attr["dtype"].type, array.tobytes()
            value.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    path.write_bytes(traced.graph_def.SerializeToString(deterministic=True))
    return path


def _save(traced: Traced, entries: Entries, path: Path) -> Path:
    """Weights and state are variables. A call of `serving_default` updates the state before it gives its outputs."""
    zeros = {node: np.zeros(entries[name]["shape"], entries[name]["dtype"]) for name, node in traced.state.items()}
    arrays = {**zeros, **traced.arrays}
    with tf.Graph().as_default() as graph:
        starts, held = {}, {}
        for node, array in arrays.items():
            with tf.name_scope(f"{builder.RESERVED}variables/{node}"):
                starts[node] = v1.placeholder(array.dtype.name, array.shape, name="start")
                held[node] = v1.Variable(starts[node], trainable=False, use_resource=True, name="variable")
        bound = {variables.handle_of(node): held[node].handle for node in zeros}
        _import(traced.graph_def, {**bound, **{node: held[node].value() for node in traced.arrays}})

        def tensors(nodes: Mapping[str, str]) -> dict[str, tf.Tensor]:
            return {name: graph.get_tensor_by_name(f"{node}:0") for name, node in nodes.items()}

        with tf.name_scope(f"{builder.RESERVED}serving"):
            with tf.control_dependencies([graph.get_operation_by_name(variables.UPDATED)] if zeros else []):
                outputs = {name: tf.identity(x) for name, x in tensors(traced.outputs).items()} or _done()
            signatures = {"serving_default": _signature(tensors(traced.inputs), outputs)}
            if zeros:
                with tf.control_dependencies([held[node].initializer for node in zeros]):
                    signatures["set_state"] = _signature({k: starts[n] for k, n in traced.state.items()}, _done())
                signatures["get_state"] = _signature({}, {k: held[n].read_value() for k, n in traced.state.items()})

        shutil.rmtree(path / "variables", ignore_errors=True)
        (path / "saved_model.pb").unlink(missing_ok=True)
        with tf.name_scope(f"{builder.RESERVED}saving"), v1.Session(config=_config_for_copying()) as session:
            session.run([held[node].initializer for node in arrays], {starts[node]: arrays[node] for node in arrays})
            writer, saver = v1.saved_model.Builder(str(path)), v1.train.Saver(held)
            writer.add_meta_graph_and_variables(session, ["serve"], signatures, saver=saver, strip_default_attrs=True)
            writer.save()
    return path


def _import(graph_def: GraphDef, bound: Mapping[str, tf.Tensor]) -> None:
    """Add the nodes to the default graph. Each placeholder that `bound` names passes that tensor on."""
    for node in graph_def.node:
        if node.name in bound:
            node.op, node.input[:] = "Identity", [f"{builder.RESERVED}bound/{node.name}"]
            node.ClearField("attr")
            node.attr["T"].type = bound[node.name].dtype.as_datatype_enum
    tf.import_graph_def(graph_def, {f"{builder.RESERVED}bound/{node}:0": x for node, x in bound.items()}, name="")


def _config_for_copying() -> object:
    config = v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.place_pruned_graph = True
    return config


def _done() -> dict[str, tf.Tensor]:
    """A signature needs an output."""
    return {"done": tf.constant(True)}


def _signature(inputs: Mapping[str, tf.Tensor], outputs: Mapping[str, tf.Tensor]) -> object:
    def described(tensors: Mapping[str, tf.Tensor]) -> dict[str, object]:
        return {
            name: v1.TensorInfo(name=x.name, dtype=x.dtype.as_datatype_enum, tensor_shape=x.shape.as_proto())
            for name, x in tensors.items()
        }

    return v1.saved_model.build_signature_def(described(inputs), described(outputs), "tensorflow/serving/predict")
