"""The long chaos run. Needs root, nftables and wirefilter. Exits 1 if a promise was broken."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import chaos

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--jobs", type=int, default=2000)
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()

root = Path(tempfile.mkdtemp(prefix="lidc-chaos-"))
print(
    f"Seed {arguments.seed}. The agents' folders and logs are in {root}, and stay if the run fails.",
    flush=True,
)
report = chaos(root, arguments.jobs, arguments.seed)
print(report)
if report.violations:
    sys.exit(1)
shutil.rmtree(root)
