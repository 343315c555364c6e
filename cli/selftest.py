"""The command `selftest`."""

from __future__ import annotations

import itertools
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..compiler.errors import GraphcError, TargetError, suggest
from ..compiler.ops import OPS
from ..compiler.ops.contract.cases import Rejects
from ..compiler.spec import loader
from ..compiler.targets import get_target
from . import options as common
from .app import app
from .options import check_outputs, words_in

if TYPE_CHECKING:
    from ..verifier.selftest.cases import OpCase, Outcome

_DTYPES = ("float16", "bfloat16", "float32")


@app.command()
def selftest(
    device: Annotated[
        str, typer.Option("--device", help="The device: npu or npu:N. On cpu, ATB is simulated.")
    ] = "npu",
    output: Annotated[Path, typer.Option("--output", "-o", help="The zip file to write.")] = Path(
        "graphc-selftest.zip"
    ),
    ops: Annotated[list[str] | None, typer.Option("--op", metavar="NAMES", help="Test only these ops.")] = None,
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", metavar="NAMES", help="Test only these dtypes.")
    ] = None,
    atb_api: common.AtbApi = None,
    timeout: Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="Stop a case after this long.")] = 300,
) -> None:
    """Test every ATB op on an Ascend device.

    The results go into one zip file, which you can send to graphc's developers.
    """
    from ..runtimes.backends import ascend
    from ..runtimes.backends.base import get_runtime
    from ..verifier.selftest.archive import CONTENTS, write_archive
    from ..verifier.selftest.cases import MOST_OPS_CRASHED, Outcome, Process, run_cases
    from ..verifier.settings import Settings
    from .progress import showing_progress

    target, simulated = get_target("atb"), get_runtime("atb").simulated(device)
    target.check_device(device)
    check_outputs(output)
    api = atb_api or "libatb_torch"
    _chosen([api], list(ascend.MODULES), "interface")
    cases = _cases(_chosen(words_in(ops), list(OPS), "op"), _chosen(words_in(dtypes), _DTYPES, "dtype"))
    outcomes: list[Outcome] = []
    with showing_progress() as progress, Process(device, timeout) as process:
        settings = Settings.read(None, None, 0, device, True, {"atb_api": api}, timeout, progress=progress)
        run: dict[str, Any] = {"device": device, "simulated": simulated, "atb_api": api}
        try:
            run |= {} if simulated else ascend.probe(process.worker, device, api, timeout)
        except TargetError as error:
            rehearsal = "No case was run. `--device cpu` runs the cases on the simulator."
            raise TargetError(f"atb cannot run on {device} here: {error.message}\n{rehearsal}") from None
        where = "the simulator (simulated: no Ascend device is used)" if simulated else f"{device} ({run['chip']})"
        print(title := f"{len(cases)} op cases on {where}, through {api}.", flush=True)
        run["stopped"] = "The run was interrupted."
        try:
            for outcome in run_cases(cases, process, settings):
                outcomes.append(outcome)
                if not outcome.agrees:
                    print(_line(outcome, simulated), flush=True)
            early = f"The run stopped, because the cases of {MOST_OPS_CRASHED} ops in a row crashed."
            run["stopped"] = early if len(outcomes) < len(cases) else None
        finally:  # what has run so far is worth sending, too
            outcomes += [Outcome(case, "not run") for case in cases[len(outcomes) :]]
            write_archive(output, title, run, outcomes)
            print(*filter(None, [run["stopped"], _summary(outcomes, simulated)]), sep="\n")
            print(f"Wrote {output}.\n{textwrap.fill(CONTENTS, 120)}")
    if any(each and each.status == "crashed" for outcome in outcomes for each in (outcome, outcome.simulator)):
        raise typer.Exit(TargetError.exit_status)
    if not any(outcome.device for outcome in outcomes):
        raise GraphcError("ATB refuses every one of these cases, so nothing was tested; choose another --op or --dtype")
    raise typer.Exit(0 if all(outcome.agrees for outcome in outcomes) else 1)


def _chosen(given: Sequence[str], known: Sequence[str], what: str) -> list[str]:
    for word in given:
        if word not in known:
            raise GraphcError(f"the self-test has no {what} '{word}'" + suggest(word, known, list_up_to=3))
    return list(dict.fromkeys(given or known))


def _cases(ops: Sequence[str], dtypes: Sequence[str]) -> list[OpCase]:
    """The ops take turns, so that a run which ends early has tried many. A case without floats comes once."""
    from ..verifier.selftest.cases import OpCase

    def of_op(op: str) -> list[OpCase]:
        found: dict[str, OpCase] = {}
        for dtype, case in itertools.product(dtypes, (each for each in OPS[op].cases if not isinstance(each, Rejects))):
            spec = case.spec(op) | {"dtype": dtype}
            (node,) = loader.load(spec).nodes
            key = json.dumps([str(case), *(value.dtype for value in (*node.inputs, *node.outputs))])
            found.setdefault(key, OpCase(op, str(case), spec))
        return list(found.values())

    return [case for turn in itertools.zip_longest(*map(of_op, ops)) for case in turn if case]


def _line(outcome: Outcome, simulated: bool) -> str:
    case, simulator = outcome.case, outcome.simulator
    verdict = outcome.status + " (simulated)" * simulated + (f"; simulator: {simulator.status}" if simulator else "")
    reason = outcome.reason or (simulator and (simulator.error or (simulator.worst and simulator.worst.reason)))
    return f"{case.op} {case.name} in {case.spec['dtype']}: {verdict}\n  {reason}"


def _summary(outcomes: Sequence[Outcome], simulated: bool) -> str:
    from ..verifier.selftest.archive import counts

    words = {"refused": "refused by graphc at compile time"}
    figures = ", ".join(f"{count} {words.get(status, status)}" for status, count in counts(outcomes).items() if count)
    if simulated:
        return f"Simulated: {figures}."
    compared = [outcome.difference for outcome in outcomes if outcome.difference is not None]
    return (
        f"{figures}.\nThe device gave exactly the simulator's values in {compared.count(0)} of {len(compared)} cases."
    )
