"""The hypothesis strategy for valid specs, the case that a seed stands for, and the shrinking of that case."""

import contextlib
import json
import random
import time

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from random_graphs.cases import Case
from random_graphs.dice import Dice
from random_graphs.draft import Draft, Style, UnfitError
from random_graphs.names import DIMS, TRICKY
from random_graphs.operands import any_dtype, any_shape, fresh
from random_graphs.structure import steps

from graphc.compiler import dims
from graphc.compiler.dtypes import BF16, F16, F32, F64

_SAMPLE_SIZES = (2, 3, 1, 4, 5, 7, 8, 16, 17)


@st.composite
def cases(draw, scale=1):
    dice = Dice(draw)
    for_atb, tricky = dice.chance(35), dice.chance(25)
    names = dice.shuffled(DIMS)[:2] if tricky and dice.chance(50) else ["n", "k"]
    sizes = {name: dice.pick(_SAMPLE_SIZES) for name in names[: dice.pick((0, 0, 1, 1, 2))]}
    dtype = dice.pick((F16, BF16) if for_atb else (F32, F32, F32, F16, BF16, F64))
    d = Draft(dice, Style(dtype, sizes, tricky, for_atb, scale))
    steps(d, 42, 5)
    if dice.chance(12):
        with contextlib.suppress(UnfitError):
            fresh(d, any_dtype(d), any_shape(d, dice.between(0, 2)), shared=False)
    body = d.written(_outputs(d))
    used = dims.symbols(*(size for declared in d.sections["inputs"].values() for size in declared["shape"]))
    spec = {"graphc": 1, "name": dice.pick(dice.pick(TRICKY)) if tricky else "random", "dtype": dtype.value}
    spec |= {"dims": {name: sizes[name] for name in used}} if used else {}
    spec |= body | ({"graphs": d.style.graphs} if d.style.graphs else {})
    return Case(spec, not dice.chance(10), dice.pick((17, 17, 17, 23, 23, 18, 20)), dice.chance(8))


def _outputs(d):
    """What no node reads, bar some that stay dead, and at times a tensor that is read, declared or already there."""
    outputs = [x for x in d.unread.values() if not d.dice.chance(6)]
    if d.pool and d.dice.chance(30):
        outputs.append(d.dice.pick(d.pool))
    if outputs and d.dice.chance(8):
        outputs.append(d.node("identity", d.dice.pick(outputs)))
    outputs = outputs or [*d.unread.values()] or d.pool[:1] or [d.node("constant", value=1, dtype=F32)]
    return list(dict.fromkeys(outputs))


def _as_test(visit, scale, database=None):
    quiet = {"deadline": None, "suppress_health_check": list(HealthCheck), "verbosity": Verbosity.quiet}
    chosen = settings(derandomize=False, database=database, phases=[Phase.reuse, Phase.shrink], **quiet)

    @chosen
    @given(cases(scale))
    def test(case):
        visit(case)

    return test


def _feed(test, seed):
    """Hypothesis's own search starts small and repeats itself. Fed bytes, it gives each seed a case of its own."""
    test.hypothesis.fuzz_one_input(random.Random(seed).randbytes(1 << 16))


def case_of(seed, scale=1):
    drawn = []
    _feed(_as_test(drawn.append, scale), seed)
    return drawn[0]


class _StillFailsError(Exception):
    pass


class _OutOfTime(BaseException):
    """Not an Exception, which hypothesis would take for one more failure to shrink."""


class _Unshrunk(InMemoryExampleDatabase):
    """Hypothesis takes what it finds under a test's main key to be shrunk already."""

    def save(self, key, value):
        super().save(key.removesuffix(b".secondary") + b".secondary", value)


def shrunk(seed, scale, fails, seconds):
    """The shortest case that is found in that time for which `fails` holds, as it does for the seed's own."""
    best, deadline = case_of(seed, scale), time.monotonic() + seconds
    verdicts = {json.dumps(best): True}

    def visit(case):
        nonlocal best
        if (text := json.dumps(case)) not in verdicts:
            if time.monotonic() > deadline:
                raise _OutOfTime
            verdicts[text] = len(text) <= len(json.dumps(best)) and fails(case)
            best = case if verdicts[text] else best
        if verdicts[text]:
            raise _StillFailsError

    test = _as_test(visit, scale, _Unshrunk())
    with contextlib.suppress(_StillFailsError):
        _feed(test, seed)
    with contextlib.suppress(_StillFailsError, _OutOfTime):
        test()
    return best
