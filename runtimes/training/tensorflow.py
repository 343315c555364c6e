"""A gradient tape and Adam on the generated `forward`, with its weights as variables.

For mixed precision the artifact is a half-precision build, and the variables stay in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from safetensors.numpy import load_file
from torch import Tensor

from ...compiler.manifest import Manifest
from ..backends.base import import_artifact
from ..devices import index_of, kind_of
from ..tensors import as_tensor, to_arrays
from . import ADAM_EPSILON, LABELS, Trainable, gradient_name


class _Names:
    """Stands where the generated code's `Scope` has the trace that exports it."""

    def __init__(self, tf: Any, manifest: Manifest, tensors: Mapping[str, Any]) -> None:
        self._tf, self._weights, self._tensors = tf, manifest.weights, tensors
        self.cells = {name: SimpleNamespace(value=self.stored(name, e["dtype"])) for name, e in manifest.state.items()}

    def stored(self, name: str, dtype: str | None = None) -> Any:
        return self._tf.cast(self._tf.convert_to_tensor(self._tensors[name]), dtype or self._weights[name]["dtype"])

    def named(self, tensor: Any, name: str) -> Any:
        return tensor


class Model(Trainable):
    def __init__(
        self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str, amp: bool
    ) -> None:
        self._source, self._manifest = import_artifact(folder), Manifest.read(folder)
        self._tf = tf = self._source.tf
        kind, index = kind_of(device), index_of(device)
        self._device, self._scales_loss = f"/GPU:{index}" if kind == "cuda" else "/CPU:0", amp and kind == "cuda"
        if ops := getattr(self._source, "ops", None):
            ops.CPU_GRADIENTS = kind == "cpu"
        constants = folder / "constants.safetensors"
        with tf.device(self._device):
            self._weights = {name: tf.Variable(array) for name, array in to_arrays(weights).items()}
            fixed = {**(load_file(constants) if constants.exists() else {}), **to_arrays(state)}
            self._tensors = {name: tf.constant(array) for name, array in fixed.items()} | self._weights
        self._trained = {name: weight for name, weight in self._weights.items() if weight.dtype.is_floating}
        self._backward = self._compiled(self._mean_gradients)
        self._optimiser: Any = None

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = self._tf.function(function, autograph=False, jit_compile=self._source.XLA or None)

        def run(*arguments: Any) -> Any:
            with self._tf.device(self._device):
                results = compiled(*arguments)
            if "GPU" in self._device:
                self._tf.test.experimental.sync_devices()
            return results

        return run

    def _forward(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        scope = self._source.formats.builder.Scope(_Names(self._tf, self._manifest, self._tensors))
        given = (self._tf.cast(inputs[name], entry["dtype"]) for name, entry in self._manifest.inputs.items())
        return dict(self._source.forward(scope, *given))

    def placed(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        with self._tf.device(self._device):
            return {name: self._tf.constant(array) for name, array in to_arrays(tensors).items()}

    def outputs(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        return _to_torch(self._compiled(self._forward)(inputs))

    def _gradients(self, inputs: Mapping[str, Any], leaves: Mapping[str, Any], probes: Mapping[str, Any] | None) -> Any:
        tf = self._tf
        with tf.GradientTape() as tape:
            tape.watch(list(leaves.values()))
            outputs = self._forward(inputs)
            ends = (
                [outputs[name] for name in probes] if probes else [tf.reduce_mean(y) for y in _floats(outputs).values()]
            )
        found = tape.gradient(ends, list(leaves.values()), probes and list(probes.values()))
        return outputs, dict(zip(leaves, self._dense(found, list(leaves.values())), strict=True))

    def _dense(self, gradients: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
        """A table's gradient comes as rows, and one that nothing depends on as None."""
        pairs = zip(gradients, leaves, strict=True)
        return [self._tf.zeros_like(x) if g is None else self._tf.convert_to_tensor(g) for g, x in pairs]

    def _mean_gradients(self, inputs: Mapping[str, Any]) -> Any:
        return self._gradients(inputs, self._trained or _floats(inputs), None)[1]

    def gradients(self, inputs: Mapping[str, Any], probes: Mapping[str, Any]) -> dict[str, Tensor]:
        compiled = self._compiled(lambda inputs: self._gradients(inputs, _floats(inputs) | self._trained, probes))
        outputs, found = compiled(inputs)
        return _to_torch(outputs | {gradient_name(name): gradient for name, gradient in found.items()})

    def backward(self, inputs: Mapping[str, Any]) -> None:
        self._backward(inputs)

    def start(self, loss: str, rate: float, weights: Mapping[str, Tensor], frozen: Collection[str] = ()) -> None:
        self._trained = {name: weight for name, weight in self._trained.items() if name not in frozen}
        for name, array in to_arrays(weights).items():
            self._weights[name].assign(array)
        if self._optimiser is None:  # it is reset and not replaced, so that the step is traced once
            optimisers = self._tf.keras.optimizers
            with self._tf.device(self._device):
                adam = optimisers.Adam(rate, epsilon=ADAM_EPSILON)
                self._loss, self._optimiser = loss, optimisers.LossScaleOptimizer(adam) if self._scales_loss else adam
                self._optimiser.build(list(self._trained.values()))
            self._fresh = [variable.numpy() for variable in self._optimiser.variables]
            self._step = self._compiled(self._one_step)
        for variable, value in zip(self._optimiser.variables, self._fresh, strict=True):
            variable.assign(value)

    def _one_step(self, batch: Mapping[str, Any]) -> Any:
        tf, trained = self._tf, list(self._trained.values())
        with tf.GradientTape() as tape:
            y = tf.cast(self._forward(batch)[next(iter(self._manifest.outputs))], trained[0].dtype)
            if self._loss == "mse":
                loss = tf.reduce_mean(tf.square(y - batch[LABELS]))
            else:
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[LABELS], y))
            scaled = self._optimiser.scale_loss(loss)
        self._optimiser.apply(self._dense(tape.gradient(scaled, trained), trained), trained)
        return loss

    def step(self, batch: Mapping[str, Any]) -> Any:
        return self._step(batch)

    def weights(self) -> dict[str, Tensor]:
        return _to_torch(self._weights)


def _floats(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_floating}


def _to_torch(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: as_tensor(tensor.numpy(), f"'{name}'") for name, tensor in tensors.items()}
