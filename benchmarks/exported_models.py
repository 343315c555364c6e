"""Times the models that the onnx and tensorflow targets export against the same models written by hand.

    python benchmarks/exported_models.py [--models lenet5 mlp] [--builds onnx17 xla] [--rounds 41]

Every contender runs in float32, takes and gives numpy arrays, and holds the same weights. Its output is checked
first. The ratio is the generated model's time over the baseline's; above the limit, the exit status is 1.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import by_hand_torch
import numpy as np
import torch
from safetensors.numpy import load_file

import graphc
from graphc.runtimes.backends.base import import_artifact
from graphc.verifier.bench.worker.timing import interleaved, machine

LIMIT = 1.05
MODELS = {"lenet5": {}, "mlp": {}, "simple_cnn": {}, "ranker": {"batch": 512}, "llama_layer": {"blocks": 32}}
BUILDS = {
    "onnx17": ("onnx", {"opset": 17}),
    "onnx23": ("onnx", {"opset": 23}),
    "tensorflow": ("tensorflow", {"xla": False}),
    "xla": ("tensorflow", {"xla": True}),
}


def onnx_pair(graph, folder, weights, inputs, state, opset):
    """Both files run in the same kind of session, with the state as inputs and outputs."""
    given = {**inputs, **state}
    declared = {**graph.inputs, **graph.state}
    free = [{axis: str(n) for axis, n in enumerate(d.type.shape) if not isinstance(n, int)} for d in declared.values()]
    module = by_hand_torch.Module(getattr(by_hand_torch, graph.name), {k: torch.tensor(v) for k, v in weights.items()})
    # torch.export takes a size of 1 to be fixed.
    examples = [
        torch.tensor(np.concatenate([array] * 2) if axes and len(array) == 1 else array)
        for array, axes in zip(given.values(), free, strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            module.eval(),
            tuple(examples),
            folder / "by_hand.onnx",
            input_names=list(given),
            dynamic_shapes=(tuple(free),),
            opset_version=max(opset, 18),  # the oldest that it writes
        )
    open_session = import_artifact(folder, "session").open_session
    ours, theirs = (open_session(folder / name, "cpu") for name in ("model.onnx", "by_hand.onnx"))
    return lambda: ours.run(None, given)[0], lambda: theirs.run(None, given)[0]


def tensorflow_pair(graph, folder, weights, inputs, state, xla):
    """Each keeps its state in variables. Keras runs as a concrete tf.function, which is its quickest call."""
    session = import_artifact(folder, "session")
    import by_hand_keras

    tf = session.tf
    model = getattr(by_hand_keras, graph.name)(weights, state)
    arrays = [np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if x.ndim == 4 else x for x in inputs.values()]
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays]
    theirs = tf.function(lambda *tensors: model(list(tensors)), jit_compile=xla).get_concrete_function(*specs)
    ours, (output,) = session.open_model(folder, "cpu")["serving_default"], graph.outputs
    return lambda: ours(inputs)[output], lambda: theirs(*map(tf.convert_to_tensor, arrays)).numpy()


def contenders(name, build, folder):
    graph, (target, options) = graphc.load(name, MODELS[name], "float32"), BUILDS[build]
    graphc.build(graph, target, folder, sample=True, options=options)
    weights, given = (load_file(folder / f"{kind}.safetensors") for kind in ("weights", "inputs"))
    state = {name: np.zeros(declared.type.shape, "float32") for name, declared in graph.state.items()}
    pair = onnx_pair if target == "onnx" else tensorflow_pair
    ours, theirs = pair(graph, folder, weights, {name: given[name] for name in graph.inputs}, state, **options)
    expected = theirs()
    if not (error := np.linalg.norm(ours() - expected) / np.linalg.norm(expected)) < 1e-4:
        sys.exit(f"{name} on {build} differs from its baseline by {error:.1e}")
    return {"generated": ours, "by hand": theirs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=BUILDS)
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # torch.onnx's remarks

    print(machine(), "", "| Model | Build | Generated, ms | By hand, ms | Ratio |", "|---|---|---|---|---|", sep="\n")
    worst = 0.0
    for name in arguments.models:
        for build in arguments.builds:
            with tempfile.TemporaryDirectory() as folder:
                times = interleaved(contenders(name, build, Path(folder)), arguments.rounds, duration=0.05)
            ours, theirs = (timing.median.value * 1e3 for timing in times.values())
            worst = max(worst, found := times["generated"].over(times["by hand"]).value)
            print(f"| {name} | {build} | {ours:.3g} | {theirs:.3g} | {found:.2f} |", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
