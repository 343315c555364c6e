"""The `graphc` command."""

from __future__ import annotations

import errno
import io
import logging
import os
import re
import signal
import sys
import traceback

from ..compiler.errors import GraphcError, TargetError
from ..runtimes.plugins import switch_off_autoload


def main() -> None:
    switch_off_autoload()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a name from a spec may not fit the terminal's encoding
    if sys.platform == "linux":  # with huge pages, torch's large temporaries cost far fewer page faults
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.argv[1:2] in (["verify"], ["audit"]):
        from .memory import tune_allocator

        tune_allocator(sys.argv[1:])
    logger = logging.getLogger("graphc")
    news, warnings = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    news.addFilter(lambda record: record.levelno < logging.WARNING)
    warnings.setLevel(logging.WARNING)
    logger.handlers = [news, warnings]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for ending in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that scratch files are removed
    try:
        execute(sys.argv[1:])
    except KeyboardInterrupt:  # before a command has begun; typer gives the same status after that
        sys.exit(128 + signal.SIGINT)


def execute(arguments: list[str]) -> None:
    """Run one command. It ends in SystemExit."""
    from . import benching, commands, generating, importing, selftest, verifying  # noqa: F401 - they add the commands
    from .app import app

    try:
        app(verifying.with_bare_data(arguments), prog_name="graphc")
    except GraphcError as error:
        print(error if error.span and error.span.line else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except SystemExit as ending:
        if ending.code is not None:  # graphc and typer always give a status; without one, it would look like success
            raise
        place = traceback.extract_tb(ending.__traceback__)[-1].filename
        print(f"error: {place} ended the command before it was done; repair or remove that library", file=sys.stderr)
        sys.exit(TargetError.exit_status)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        size = re.search(r"allocate (\d+) bytes", str(error))
        wanted = f" for a tensor of {int(size[1]) / 2**30:,.1f} GiB" if size else ""
        shortage = f"there is not enough memory{wanted}; choose smaller sizes"
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and "No usable temporary" not in str(error):
            raise
        shortage = f"cannot write {error.filename or 'the output or a temporary file'}: {error.strerror}"
    print(f"error: {shortage}", file=sys.stderr)
    sys.exit(GraphcError.exit_status)
