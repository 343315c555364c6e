"""Any frozen TensorFlow graph as a contender, with no spec."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....compiler.errors import GraphcError, suggest
from ....compiler.tensor_tables import Listed, read_table, tensor_name
from ....runtimes.devices import index_of, kind_of
from . import profiles, timing
from .contender import Contender

RANDOM_INTEGERS_BELOW = 10


def dataset_file(folder: Path, side: str, size: int | str) -> Path:
    return folder / "dataset" / f"{side}_tensor_datas_{size}.json"


class Frozen(Contender):
    def __init__(self, folder: str, device: str) -> None:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        self._tf, self._folder, v1 = tf, Path(folder), tf.compat.v1
        kind, index = kind_of(device), index_of(device)
        path = self._folder / "model.pb"
        try:
            with tf.Graph().as_default() as graph, graph.device(f"/GPU:{index}" if kind == "cuda" else None):
                tf.import_graph_def(definition := v1.GraphDef.FromString(path.read_bytes()), name="")
        except (DecodeError, ValueError, tf.errors.OpError) as error:
            raise GraphcError(f"{path} is not a frozen GraphDef that this TensorFlow reads: {error}") from None
        config = v1.ConfigProto(allow_soft_placement=True, device_count={} if kind == "cuda" else {"GPU": 0})
        config.gpu_options.allow_growth = True
        self._session = v1.Session(graph=graph, config=config)
        self._names = [f"{node.name}:0" for node in definition.node]
        self._inputs, self._outputs = (read_table(self._folder / f"{side}_tensors.csv") for side in ("input", "output"))
        for listed in (*self._inputs, *self._outputs):
            if (dtype := self._tensor(listed.name, listed).dtype.name) != listed.dtype:
                raise GraphcError(f"'{listed.name}' is {dtype} in the graph, and not {listed.dtype}", listed.span)
        # A graph that looks strings up keeps the step that fills its tables.
        self._session.run([op for op in graph.get_operations() if op.name == "init_all_tables"])

    def _tensor(self, name: str, place: Listed | Path) -> Any:
        try:
            return self._session.graph.get_tensor_by_name(name)
        except (KeyError, ValueError):
            message = f"the graph has no tensor '{name}'" + suggest(name, self._names)
            if isinstance(place, Path):
                raise GraphcError(f"{place}: {message}") from None
            raise GraphcError(message, place.span) from None

    def prepare(self, size: int, seed: int | None, rtol: float | None, atol: float | None) -> dict[str, Any]:
        """With a seed the inputs are random, and else the dataset's. Its outputs, if it has any, are compared."""
        expected: dict[str, Any] = {}
        if seed is None:
            self._feeds = self._read(path := dataset_file(self._folder, "input", size))
            self._check_batch(path, size)
            if (path := dataset_file(self._folder, "output", size)).exists():
                expected = self._read(path)
        else:
            generator = np.random.default_rng(abs(seed))
            self._feeds = {listed.name: self._random(listed, size, generator) for listed in self._inputs}
        self._fetches = list(dict.fromkeys([*(listed.name for listed in self._outputs), *expected]))
        try:
            first = timing.seconds(self.call)
        except (ValueError, self._tf.errors.InvalidArgumentError) as error:
            cause = str(getattr(error, "message", error)).strip().split("\n\n")[0][:600]
            kind = "the dataset's" if seed is None else "random"
            raise GraphcError(f"{self._folder} cannot run on {kind} inputs of batch size {size}: {cause}") from None
        actual = dict(zip(self._fetches, self.call(), strict=True))
        found = (_difference(np.asarray(actual[name]), expected[name], rtol, atol) for name in expected)
        problems = [f"'{name}' {problem}" for name, problem in zip(expected, found, strict=True) if problem]
        compared = {listed.name: listed.name in expected for listed in self._outputs}
        return {"seconds": first, "compared": compared, "problems": problems}

    def _check_batch(self, path: Path, size: int) -> None:
        """The rate is worked out from the size in the file's name."""
        sizes = [
            own
            for listed in self._inputs
            for declared, own in zip(listed.shape, np.shape(self._feeds.get(listed.name, 0)), strict=False)
            if declared is None
        ]
        if sizes and size not in sizes:
            raise GraphcError(f"{path} holds a batch of {sizes[0]}, and its name says {size}")

    def call(self) -> Any:
        return self._session.run(self._fetches, self._feeds)

    def profile(self) -> dict[str, float]:
        return profiles.of_tensorflow(self._tf, self._session, self._feeds, self._fetches)

    def _random(self, listed: Listed, size: int, generator: np.random.Generator) -> Any:
        shape = [size if each is None else each for each in listed.shape]
        dtype = self._tensor(listed.name, listed).dtype
        if dtype.is_floating:
            return np.asarray(generator.standard_normal(shape)).astype(dtype.as_numpy_dtype)
        numbers = np.asarray(generator.integers(2 if dtype.is_bool else RANDOM_INTEGERS_BELOW, size=shape))
        return (numbers.astype(bytes) if listed.dtype == "string" else numbers).astype(dtype.as_numpy_dtype)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise GraphcError(f"cannot read {path}: {error}") from None
        if not isinstance(content, Mapping):
            raise GraphcError(f"{path} must map the names of tensors to their values")
        arrays = {}
        for key, values in content.items():
            dtype = self._tensor(name := tensor_name(key), path).dtype
            try:
                arrays[name] = np.array(values, dtype.as_numpy_dtype)
                if dtype.name == "string":
                    arrays[name] = np.asarray(np.frompyfunc(str.encode, 1, 1)(arrays[name]), object)
                elif dtype.is_integer and not np.array_equal(arrays[name], values):
                    raise ValueError("they are not whole numbers")
            except (ValueError, TypeError, OverflowError) as error:
                raise GraphcError(f"{path}: the values of '{key}' are no {dtype.name} array: {error}") from None
        return arrays


def _difference(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str | None:
    """With no golden there is no yardstick. The default allows what another order of float32 sums would change."""
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, and the dataset has {list(expected.shape)}"
    if "float" not in expected.dtype.name:
        wrong = actual.astype(expected.dtype) != expected
    else:
        default = {"float16": 1e-2, "bfloat16": 5e-2}.get(expected.dtype.name, 1e-4)
        actual, expected = actual.astype(float), expected.astype(float)
        if rtol is None and atol is None:
            rtol, atol = (
                default,
                default * float(np.sqrt(np.square(np.nan_to_num(expected, posinf=0, neginf=0)).mean())),
            )
        wrong = ~np.isclose(actual, expected, rtol or 0, atol or 0, equal_nan=True)
    if not np.any(wrong):
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    example = f"at {list(at)} it is {actual[at]}, and the dataset has {expected[at]}"
    return f"differs in {np.sum(wrong)} of {expected.size} elements: {example}"
