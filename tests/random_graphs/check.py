"""Holds one target to the golden on one case: two calls of one model, at two sizes, with the state carried over."""

import functools
import json
import math
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import torch
from random_graphs.cases import Verdict

import graphc
from graphc.compiler.artifact import write_files
from graphc.compiler.dtypes import I32, I64
from graphc.compiler.ops import Add, Cast, Cumsum, Mul, Pow, Sub, Sum
from graphc.compiler.targets import get_target
from graphc.golden import interpreter
from graphc.golden.sample import Sampler
from graphc.runtimes.backends.base import get_runtime
from graphc.runtimes.session import Session
from graphc.verifier.data.variants import Data
from graphc.verifier.judge.tensors import EndToEnd


class _OutOfDomainError(Exception):
    pass


class Expected:
    """The data of a spec's calls and what they should give. It serves every target."""

    def __init__(self, spec):
        self.graph = graph = graphc.load(spec)
        self.data = Data(graph, None, None, 0, random_state=True)
        self.weights, self.start = dict(self.data.weights), dict(self.data.state)
        self.data.weights = self.weights
        self.variants = [self.data.variants[0], self._second_variant()]
        self._judges = {}
        state = self.start
        for variant in self.variants:
            state = self._state_after(replace(variant, replaced=state))

    def _second_variant(self):
        """An even size becomes 1, and an odd one larger. Failing that, the nearest sizes that the graph takes."""
        changes = (lambda n: 2 * n + 3 if n % 2 else 1), (lambda n: 2 * n + 3), (lambda n: 2 * n), (lambda n: n + 1)
        sampler, sample = Sampler(self.graph, 1), self.graph.dims
        for change in changes:
            sizes = {name: change(size) for name, size in sample.items()}
            if all(guard.holds(sizes) for guard in self.graph.guards):
                try:
                    return self.data.variant(sampler.inputs(sizes, negative=True))
                except graphc.GraphcError:
                    continue
        return self.data.variant(sampler.inputs(sample, negative=True))

    def _state_after(self, variant):
        tensors = dict(self.data.tensors(variant))
        try:
            for value, held in interpreter.run(self.graph, tensors, variant.sizes):
                tensors[value.name] = interpreter.dense(held, value.dtype)
        except graphc.GraphcError as error:
            raise _OutOfDomainError(error.message) from None
        for node in self.graph.nodes:
            if not all(_in_range(node, value, tensors) for value in node.outputs):
                raise _OutOfDomainError(f"{node} leaves the range of its dtype")
        return self.start | {name: tensors[value.name] for name, value in self.graph.updates.items()}

    def judge(self, call, before, tensors):
        """The golden starts from the target's own state, which has been judged. Most targets agree on it."""
        key = call, *(tensor.double().numpy().tobytes() for tensor in before.values())
        if key not in self._judges:
            self._judges[key] = EndToEnd(self.data, replace(self.variants[call], replaced=before), lambda: None)
        return self._judges[key].judge(tensors, None)


def _in_range(node, value, tensors):
    """-inf is in range where an op only moves it. C leaves open what becomes of a number that no integer holds."""
    if isinstance(node.op, Cast) and value.dtype.is_integer and node.inputs[0].dtype.is_float:
        x = tensors[node.inputs[0].name]
    elif value.dtype in (I32, I64) and isinstance(node.op, Add | Sub | Mul | Pow | Sum | Cumsum):
        operands = [interpreter.literal_tensor(v) if v.is_literal else tensors[v.name] for v in node.inputs]
        x = node.op.compute(torch, *(operand.double() for operand in operands))
    elif value.dtype.is_float:
        x = tensors[value.name]
        x = x.masked_fill(x == -math.inf, 0) if node.op.exact else x
    else:
        return True
    return bool(x.double().abs().max() <= min(value.dtype.largest / 2, 1e18))


@functools.lru_cache(1)
def _expected(text):
    return Expected(json.loads(text))


def check(case, target):
    """Any error but a refusal at compile time is a failure, in the loader and the golden too."""
    try:
        expected = _expected(json.dumps(case.spec))
        try:
            files = get_target(target).generate(expected.graph, case.options(target))
        except graphc.UnsupportedError as error:
            return Verdict("refused", error.message)
        with tempfile.TemporaryDirectory(prefix="graphc-") as folder:
            write_files(Path(folder), files)
            get_runtime(target).finish(Path(folder), "cpu")
            return _run(expected, Path(folder))
    except _OutOfDomainError as error:
        return Verdict("skipped", str(error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        return Verdict("failed", f"{type(error).__name__} at {where}: {str(error).strip()[:1500]}")


def _run(expected, folder):
    graph, weights = expected.graph, _copied(expected.weights)
    session = Session(folder, "cpu", weights, _copied(expected.start))
    calls = []
    for variant in expected.variants:
        inputs, before = _copied(variant.inputs), _copied(session.state)
        calls.append((before, session(inputs), _copied(session.state)))
        for name, tensor in (variant.inputs | expected.weights).items():
            if not torch.equal(tensor, (inputs | weights)[name]):
                return Verdict("failed", f"changed: '{name}' is not as it was before the call")
    findings = []
    for call, (before, outputs, state) in enumerate(calls):  # only now, since outputs must outlast the next call
        dtypes = {name: interpreter.torch_dtype(value.dtype) for name, value in graph.outputs.items()}
        if (found := {name: tensor.dtype for name, tensor in outputs.items()}) != dtypes:
            return Verdict("failed", f"signature: the outputs are {found}, and should be {dtypes}")
        findings += [(call, f) for tensors in (outputs, state) for f in expected.judge(call, before, tensors)]
    for status in ("failed", "inconclusive"):
        for call, f in findings:
            if f.status == status:
                example = f"; at {f.at} it is {f.actual} for {f.expected}" if f.at is not None else ""
                return Verdict(status, f"values: '{f.tensor}' of {f.op} in call {call + 1}: {f.reason}{example}")
    return Verdict("passed")


def _copied(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}
