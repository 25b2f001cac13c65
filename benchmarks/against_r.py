"""Whole jobs beside the R package that users would take instead: the fit, its errors and totals.

Each side has its default settings and threads. kronfit's time is that of its first fit in a new
process, from a table in memory.
"""

import subprocess
import sys

from harness import SHARED

JOBS = "index", "hurdle", "smooth_index", "smooths", "slopes", "crossed", "nested"

if __name__ == "__main__":
    for job in sys.argv[1:] or JOBS:
        subprocess.run([sys.executable, SHARED / "peers/jobs.py", job], check=True)
