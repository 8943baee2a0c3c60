"""Run a command, and report its wall time and the peak memory of all its processes together.

python benchmarks/watch.py privlens demo --out runs/timed
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def watch(command, **options):
    """Seconds, and the peak of the summed resident memory in bytes. Shared pages count once for each process."""
    start, peak, process = time.perf_counter(), 0, subprocess.Popen(command, **options)
    while process.poll() is None:
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            peak = max(peak, sum(one.memory_info().rss for one in [parent, *parent.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak


if __name__ == "__main__":
    seconds, peak = watch(sys.argv[1:])
    print(f"{seconds:.0f} s, {peak / 1e9:.2f} GB")
