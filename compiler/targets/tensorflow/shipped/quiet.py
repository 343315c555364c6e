"""Imports TensorFlow without its start-up messages. Set TF_CPP_MIN_LOG_LEVEL=0 to see them."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """TensorFlow reads the variable once, for its later messages. The first few ignore it."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ or "tensorflow" in sys.modules or sys.__stderr__ is None:
        yield
        return
    sys.__stderr__.flush()
    os.environ["TF_CPP_MIN_LOG_LEVEL"], terminal = "3", os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]


# Left alone, TensorFlow's first op takes all the memory of every GPU, even an op that runs on the CPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

with _silence():
    import tensorflow as tf

__all__ = ["tf"]
