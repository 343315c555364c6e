"""The time of each step of a model, from the backends that can tell."""

from __future__ import annotations

import json
import linecache
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor

from ....runtimes.backends.base import import_artifact
from ....runtimes.devices import index_of, kind_of
from ....runtimes.session import Session
from ....runtimes.tensors import to_arrays

CALLS = 7
"""Each step's median over this many calls is taken."""
Steps = Iterable[tuple[str, float]]


def of_artifact(
    folder: Path, session: Session, inputs: Mapping[str, Tensor], device: str, synchronise: Callable[[], None]
) -> dict[str, float] | None:
    target = session.manifest.data["target"]
    if target == "torch":
        return _medians(step for _ in range(CALLS) for step in _torch_lines(session, inputs, synchronise))
    if target not in ("onnx", "tensorflow") or session.manifest.data["settings"].get("xla"):
        return None
    with tempfile.TemporaryDirectory(prefix="graphc-") as scratch:
        model = import_artifact(folder)
        exported = model.export(to_arrays(session.weights), scratch)
        if target == "onnx":
            return _onnx(exported.path, to_arrays({**inputs, **session.state}), device)
        if exported.name != "model.pb":
            return None
        graph_def = model.tf.compat.v1.GraphDef.FromString(exported.read_bytes())
        names = [model.session._listed(Path(scratch), side) for side in ("input", "output")]
        feeds = {names[0][name]: array for name, array in to_arrays(inputs).items()}
        return of_tensorflow(model.tf, model.session.open_session(graph_def, device), feeds, [*names[1].values()])


def of_tensorflow(tf: Any, session: Any, feeds: Mapping[str, Any], fetches: list[str]) -> dict[str, float]:
    steps: list[tuple[str, float]] = []
    for _ in range(CALLS):
        trace, v1 = tf.compat.v1.RunMetadata(), tf.compat.v1
        session.run(fetches, feeds, v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE), trace)
        nodes = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
        steps += [(node.node_name, node.all_end_rel_nanos / 1e9) for node in nodes if node.node_name[:1] != "_"]
    return _medians(steps)


def _onnx(path: Path, feeds: Mapping[str, Any], device: str) -> dict[str, float] | None:
    import onnxruntime

    if any(array.dtype.kind == "V" for array in feeds.values()):  # its plain call takes no bfloat16
        return None
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix, options.log_severity_level = True, str(path), 4
    kind, index = kind_of(device), index_of(device)
    settings = {"device_id": index, "use_tf32": 0}  # as in the session that was timed
    provider = ("CUDAExecutionProvider", settings) if kind == "cuda" else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(str(path), options, providers=[provider])
    for _ in range(CALLS):
        session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    kernels = (event for event in events if event["name"].endswith("_kernel_time"))
    return _medians((event["name"].removesuffix("_kernel_time"), event["dur"] / 1e6) for event in kernels)


def _torch_lines(session: Session, inputs: Mapping[str, Tensor], synchronise: Callable[[], None]) -> Steps:
    """Each line of a generated `forward` is one node. Its name is its module's path, a space, and its text."""
    paths = {id(module): path for path, module in session.run.module.named_modules()}  # type: ignore[attr-defined]
    spent: dict[str, float] = defaultdict(float)
    line, start = "", 0.0

    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal line, start
        if event == "call" and (frame.f_code.co_name != "forward" or id(frame.f_locals.get("self")) not in paths):
            return None
        synchronise()
        if event != "call":  # the time that it takes to enter a callee is no node's
            spent[line] += time.perf_counter() - start
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        line = f"{paths[id(frame.f_locals['self'])]} {text}" if event == "line" else ""
        start = time.perf_counter()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        session(inputs)
    finally:
        sys.settrace(previous)
    return [(line, seconds) for line, seconds in spent.items() if line]


def _medians(steps: Steps) -> dict[str, float]:
    times = defaultdict(list)
    for name, seconds in steps:
        times[name].append(seconds)
    return {name: statistics.median(each) for name, each in times.items()}
