"""Runs the graph executor from exported files. It needs only TVM and numpy."""

from __future__ import annotations

import collections
import ctypes
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bfloat16
import numpy as np
import tvm
from bfloat16 import Array
from exporter import GRAPH, LIBRARY, PARAMS, SIGNATURE, exported
from tvm.contrib import graph_executor

KEPT_EXECUTORS = 8

# Left alone, TVM takes half of the cores, and pins its threads to the first ones whatever else runs there.
if "OMP_NUM_THREADS" not in os.environ:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("TVM_NUM_THREADS", str(cores or 1))
os.environ.setdefault("TVM_BIND_THREADS", "0")


class OperandError(ValueError):
    """An integer does not fit the op that reads it."""


def stored(array: Array) -> Array:
    return array.view(bfloat16.STORAGE) if array.dtype.name == "bfloat16" else array


def restored(array: Array) -> Array:
    """numpy knows bfloat16 once ml_dtypes is imported. Until then, the bits are the result."""
    if array.dtype == bfloat16.STORAGE and "bfloat16" in np.sctypeDict:
        return array.view("bfloat16")
    return array


def longest(*lengths: Array) -> int | None:
    """A bound on these lengths of packed sequences, or None if a bound would save attention little.

    Each bound is compiled apart, so they come in steps.
    """
    bound = max(384, *(-(-int(each.max()) // 128) * 128 for each in lengths))
    return bound if any(2 * bound <= each.sum() for each in lengths) else None


def _memory_of(array: tvm.nd.NDArray) -> Array:
    """The same memory as a numpy array, which `numpy()` would copy."""
    size = int(np.prod(array.shape)) * np.dtype(array.dtype).itemsize
    memory = (ctypes.c_char * size).from_address(array.handle.contents.data)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


class Executor:
    """The graph executor for one size of the free dims."""

    def __init__(self, folder: Path, weights: dict[str, tvm.nd.NDArray]) -> None:
        self.signature = json.loads((folder / SIGNATURE).read_text())
        graph = (folder / GRAPH).read_text()
        self.module = graph_executor.create(graph, tvm.runtime.load_module(str(folder / LIBRARY)), tvm.cpu())
        self.module.load_params((folder / PARAMS).read_bytes())
        borrowable = unaliased_arguments(json.loads(graph))
        for name, plain in self.signature["weights"].items():
            self.module["set_input_zero_copy" if plain in borrowable else "set_input"](plain, weights[name])

    def __call__(
        self, inputs: dict[str, Array], state: dict[str, Array], blocks: dict[str, Array] | None = None
    ) -> tuple[dict[str, Array], list[Any]]:
        """The outputs, and the writes to state in order: each a name, its slots or None for all, and the values.

        For a cache that is in `blocks`, `state` holds only those blocks. They must be all that the call reads.
        """
        for kind, arrays in (("inputs", inputs), ("state", state)):
            for name, plain in self.signature[kind].items():
                if blocks and name in blocks:
                    _memory_of(self.module.get_input(plain))[blocks[name]] = stored(arrays[name])
                else:
                    self.module.get_input(plain).copyfrom(stored(arrays[name]))
        self.module.run()
        results = (self.module.get_output(index).numpy() for index in range(self.module.get_num_outputs()))
        outputs = {name: next(results) for name in self.signature["outputs"]}
        writes = []
        for write in self.signature["writes"]:
            values, slots = next(results), next(results) if write["by_slots"] else None
            if slots is not None:
                values, slots = values[slots >= 0], slots[slots >= 0]
            writes.append((write["state"], slots, values))
        for message, holds in zip(self.signature["checks"], results):
            if not holds:
                raise OperandError(message)
        return outputs, writes


def unaliased_arguments(graph: dict[str, Any]) -> set[str]:
    """A reshape or a result may share an argument's storage, and would not follow it to a borrowed buffer."""
    storage, first = graph["attrs"]["storage_id"][1], graph["node_row_ptr"]
    users = collections.Counter(storage)
    users.update(storage[first[node] + index] for node, index, *_ in graph["heads"])
    return {graph["nodes"][node]["name"] for node in graph["arg_nodes"] if users[storage[first[node]]] == 1}


class Model:
    """Compiles on the first call with each size of the free dims.

    `compiled` is a dict in which models that are handed the same one find each other's builds.
    """

    def __init__(
        self,
        module: Callable[..., tuple[tvm.IRModule, dict[str, Any]]],
        sizes_of: Callable[[dict[str, Array]], dict[str, int | None]],
        weights: dict[str, Array],
        state: dict[str, Array],
        device: str,
        compiled: dict[str, dict[str, bytes]] | None = None,
    ) -> None:
        if device.partition(":")[0] != "cpu":
            raise ValueError(f"this artifact runs on the CPU, and not on '{device}'")
        arrays = {name: tvm.nd.array(stored(array)) for name, array in weights.items()}

        @functools.lru_cache(KEPT_EXECUTORS)
        def executor_for(**sizes: int | None) -> Executor:
            with exported(*module(**sizes), {} if compiled is None else compiled) as folder:
                return Executor(folder, arrays)

        self._executor_for, self._sizes_of, self._state = executor_for, sizes_of, state

    def __call__(self, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs, writes = self.executor(inputs)(inputs, self._state)
        for name, slots, values in writes:
            tensor = self._state[name] = np.require(self._state[name], requirements="W")
            stored(tensor)[... if slots is None else divmod(slots, tensor.shape[1])] = values
        return {name: restored(array) for name, array in outputs.items()}

    def executor(self, inputs: dict[str, Array]) -> Executor:
        return self._executor_for(**self._sizes_of(inputs))
