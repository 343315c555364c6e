"""The random graphs' own machinery: it must see a fault, outlive a crash, and shrink."""

import pytest
from random_graphs import campaign, cases, tally
from random_graphs.cases import Case
from random_graphs.check import check
from random_graphs.generator import case_of
from random_graphs.isolation import Checker
from random_graphs.shrinking import shrunk
from support import spec

import graphc
from graphc.compiler.passes import drop_dead_nodes

COUNTER = spec(
    [{"op": "add", "in": ["total", "step"], "out": "total"}, {"op": "mul", "in": ["x", "total"], "out": "y"}],
    dims={"n": 3},
    inputs={"x": ["n", 4], "step": [4]},
    state={"total": [4]},
)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("x * self.total", "x * self.total * 1.001", "values: 'y' of mul in call 1"),
        ("x * self.total", "x * self.total + (len(x) != 3)", "values: 'y' of mul in call 2"),
        ("self.total.copy_(", "self.total = (", "values: 'total' of add in call 1"),
        ("x * self.total", "x.mul_(self.total)", "changed: 'x'"),
        ("x * self.total", "(x * self.total).double()", "signature"),
        ("x * self.total", "x @ x", "RuntimeError"),
    ],
)
def test_check_sees_a_planted_fault(sabotage, old, new, reason):
    assert check(Case(COUNTER), "torch").status == "passed"
    sabotage(old, new)
    verdict = check(Case(COUNTER), "torch")
    assert verdict.status == "failed" and verdict.reason.startswith(reason)


@pytest.mark.slow
def test_failure_is_shrunk_written_out_and_counted(sabotage, tmp_path):
    def is_large_and_fails(case):
        return len(case.spec["nodes"]) > 4 and check(case, "torch").reason.startswith("values")

    sabotage(" + ", " - ")
    seed = next(seed for seed in range(500) if is_large_and_fails(case_of(seed)))
    records = list(campaign.run([seed], ["torch"], check, tmp_path, shrink_seconds=60))
    case, target = cases.read(tmp_path / f"torch_{seed}.yaml")
    assert len(graphc.load(case.spec).nodes) <= 2
    assert check(case, target).status == "failed"
    assert tally.has_failure(records)
    assert tally.summary(campaign.read_log(tmp_path)).splitlines()[2].split()[:5] == ["torch", "0", "0", "0", "1"]


@pytest.mark.slow
def test_a_large_graph_shrinks_to_the_node_that_matters():
    def has_it(case):
        return any(node.op.name == "sin" and node.scope for node in drop_dead_nodes(graphc.load(case.spec)).nodes)

    drawn = (case_of(seed, atb_api="libatb_torch") for seed in range(500))
    large = next(case for case in drawn if len(graphc.load(case.spec).nodes) > 100 and has_it(case))
    small = shrunk(large, has_it, 600)
    assert has_it(small) and len(graphc.load(small.spec).nodes) <= 6


def test_crash_and_hang_are_verdicts():
    checker = Checker(60, eval)
    assert checker("__import__('os')._exit(7)", {}) == ("failed", "crash: the process exited with status 7")
    assert checker("1 + 1", {}) == 2
    checker.timeout = 0.1
    assert checker("__import__('time').sleep(60)", {}) == ("failed", "hang: no result in 0.1 s")
