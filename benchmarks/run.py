"""Run the speed benchmarks and print their tables: all of them, or those that are named.

The statistical studies (coverage, sparse_data, random_models, designs, smooths, against_glmmtmb,
test_sizes, glmm_separability, mle_coverage, mle_groups) run only when named.
"""

import os
import subprocess
import sys
from pathlib import Path

SPEED = ["against_r", "against_tmb", "against_gpboost", "cliffs", "sweep", "scale", "surveys"]
SPEED += ["species", "mle", "mle_jobs", "mle_disk", "simulated_ratios"]

if __name__ == "__main__":
    # These force an older kernel on the BLAS, for kronfit and its peers alike.
    forced = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in forced}
    for name in sys.argv[1:] or SPEED:
        print(f"\n## {name}\n", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        subprocess.run([sys.executable, script], check=True, env=environment)
