"""The statistics of the timer, on made-up times."""

import math
import random

import pytest

from graphc import GraphcError
from graphc.cli.benching import read_sweep
from graphc.verifier.bench.worker import timing
from graphc.verifier.bench.worker.timing import Timing


def made_up(generator, speed, between_processes, between_rounds):
    def process():
        own = speed * math.exp(generator.gauss(0, between_processes))
        return [[own * math.exp(generator.gauss(0, between_rounds))] for _ in range(4)]

    return Timing([process() for _ in range(3)])


@pytest.mark.parametrize("noise", [(0, 0.05), (0.05, 0.005), (0.03, 0.03)])
def test_the_interval_of_a_ratio_holds_the_truth_and_shows_a_real_difference(noise):
    generator = random.Random(0)
    ratios = [made_up(generator, 1.5, *noise).over(made_up(generator, 1, *noise)) for _ in range(500)]
    assert sum(ratio.low <= 1.5 <= ratio.high for ratio in ratios) >= 0.93 * 500
    assert sum(ratio.low > 1 for ratio in ratios) >= 0.95 * 500


def test_percentiles_are_over_the_calls():
    measured = Timing([[list(range(1, 51)), list(range(51, 101))]])
    assert (measured.percentile(0.9), measured.percentile(0.99)) == (90, 99)


def test_contenders_alternate_and_the_warm_up_is_left_out(monkeypatch):
    clock, calls = [0.0], []

    def call(name):
        clock[0] += 1 if calls[-1:] == [name] else 3  # cold after the other has run
        calls.append(name)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing, "PAUSE", 0)
    times = timing.interleaved({name: lambda name=name: call(name) for name in "ab"}, turns=3, duration=5)
    assert [name for index, name in enumerate(calls) if calls[index - 1 : index] != [name]] == list("abab")
    assert times["a"].blocks == times["b"].blocks == [[1] * 5] * 3


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("batch=1,2,4,...,32", [1, 2, 4, 8, 16, 32]),
        ("batch=10, 20, ..., 45", [10, 20, 30, 40, 45]),
        ("batch=7,3", [7, 3]),
    ],
)
def test_a_sweep(text, sizes):
    assert read_sweep(text) == ("batch", sizes)


@pytest.mark.parametrize(
    "text", ["batch", "batch=", "batch=0", "batch=1,...,8", "batch=4,2,...,8", "batch=1,2,...,2048"]
)
def test_a_sweep_that_makes_no_sense(text):
    with pytest.raises(GraphcError, match="--sweep"):
        read_sweep(text)
