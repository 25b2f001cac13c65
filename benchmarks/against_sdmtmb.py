"""Whole jobs beside sdmTMB, on its own tutorial's data: the fit, its errors and the yearly totals.

Each side has its default settings and threads. kronfit's time is that of its first fit in a new
process, from a table in memory.
"""

import subprocess
import sys

from harness import SHARED

if __name__ == "__main__":
    for job in sys.argv[1:] or ("index", "hurdle"):
        subprocess.run([sys.executable, SHARED / "peers/jobs.py", job], check=True)
