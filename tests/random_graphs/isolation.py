"""Runs the checks in one long-lived process, so that imports are paid once and a crash is one verdict."""

import gc
import multiprocessing
import os

from random_graphs.cases import Verdict

from graphc.runtimes.process.child import cause_of_exit

CHECKS_IN_ONE_PROCESS = 3000
"""The frameworks keep something of every model that they have loaded."""


def _check(case, target):
    from random_graphs.check import check

    return check(case, target)


def _serve(pipe, check):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tensors this small, more threads only spin
    gc.set_threshold(100_000)  # the collector would walk the frameworks' objects several times for each graph
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        pipe.send(check(*job))


class Checker:
    def __init__(self, timeout, check=_check):
        self.timeout, self._check = timeout, check
        self._process = None

    def __call__(self, case, target):
        if self._process is None or self._done == CHECKS_IN_ONE_PROCESS:
            self._start()
        self._done += 1
        try:
            self._pipe.send((case, target))
            if self._pipe.poll(self.timeout):
                return self._pipe.recv()
            reason = f"hang: no result in {self.timeout:g} s"
        except (EOFError, OSError):
            self._process.join()
            reason = f"crash: the process {cause_of_exit(self._process.exitcode)}"
        self.close()
        return Verdict("failed", reason)

    def _start(self):
        self.close()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process, self._done = context.Process(target=_serve, args=(theirs, self._check), daemon=True), 0
        self._process.start()
        theirs.close()

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None
