"""Runs each graphc command that it reads in a forked child, so that graphc is imported only once."""

import gc
import json
import os
import resource
import sys
import traceback

import numpy  # noqa: F401

import graphc.cli.benching
import graphc.cli.commands
import graphc.cli.verifying
from graphc.compiler.targets import NAMES, Options, get_target


def child(job):
    sys.dont_write_bytecode = True  # under a cap on file size, Python would cache half a module
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # and so would its workers
    os.chdir(job["folder"])
    for descriptor in (1, 2):
        os.dup2(os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    for name, most in job["limits"].items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    exec(job["first"], {})
    sys.argv[1:] = job["arguments"]
    status = 1
    try:
        graphc.cli.main()
    except SystemExit as ended:
        status = ended.code or 0
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(status)  # Python's own way out takes longer than most commands


if __name__ == "__main__":
    for name in NAMES:
        get_target(name).generate(graphc.load("mlp", dtype="float16"), Options())
    gc.freeze()
    while line := sys.stdin.readline():
        children = []
        for job in json.loads(line):
            if not (pid := os.fork()):
                child(job)
            children.append(pid)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)
