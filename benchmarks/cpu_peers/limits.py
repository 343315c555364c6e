"""What the processor can do at best, measured by two C loops that share nothing with graphc's kernels."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from graphc.verifier.bench.worker.timing import seconds

SOURCE = """
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
enum { SUMS = LANES == 8 ? 12 : 24, STREAMS = 4 };
volatile vector sink;

long multiply_adds(long rounds) {
    vector sums[SUMS], factor = sink, term = sink;
    for (int s = 0; s < SUMS; s++) sums[s] = sink;
    for (long r = 0; r < rounds; r++)
        _Pragma("GCC unroll 24") for (int s = 0; s < SUMS; s++) sums[s] = sums[s] * factor + term;
    for (int s = 0; s < SUMS; s++) sink = sums[s];
    return 2 * rounds * SUMS * LANES;
}

long read_all(const vector *data, long bytes) {
    vector sums[STREAMS] = {0};
    long length = bytes / sizeof(vector) / STREAMS;
    for (long i = 0; i < length; i++)
        for (int s = 0; s < STREAMS; s++) sums[s] += data[s * length + i];
    for (int s = 0; s < STREAMS; s++) sink = sums[s];
    return length * STREAMS * sizeof(vector);
}
"""
BYTES = 1 << 29


def measure() -> tuple[float, float]:
    """Floating-point operations a second, and bytes read from memory a second, on all cores."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "limits.so"
        options = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
        subprocess.run([os.environ.get("CC", "cc"), *options], input=SOURCE, text=True, check=True)
        library = ctypes.CDLL(str(path))
    library.multiply_adds.restype = library.read_all.restype = ctypes.c_long
    cores = torch.get_num_threads()
    parts = torch.ones(cores, BYTES // 4 // cores)

    def best_rate(work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(cores) as pool:

            def on_all_cores() -> int:
                return sum(pool.map(work, range(cores)))

            return on_all_cores() / min(seconds(on_all_cores) for _ in range(20))

    return (
        best_rate(lambda core: library.multiply_adds(ctypes.c_long(10_000_000))),
        best_rate(
            lambda core: library.read_all(ctypes.c_void_p(parts[core].data_ptr()), ctypes.c_long(parts[0].nbytes))
        ),
    )
