"""Coverage-guided fuzzing of our parsers, one after another. Needs the `fuzz` extra. Exits 1 on a finding."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.targets import TARGETS


def fuzz(name, seconds, seed, root):
    """Returns whether it found nothing. libFuzzer ends the process that it runs in, so it gets its own."""
    corpus, log = root / name, root / f"{name}.log"
    corpus.mkdir()
    for number, data in enumerate(TARGETS[name].seeds()):
        (corpus / f"seed-{number}").write_bytes(data)
    flags = {"max_total_time": seconds, "seed": seed, "max_len": 10_000, "timeout": 10}
    flags |= {"artifact_prefix": f"{corpus}-", "print_final_stats": 1}
    command = [sys.executable, "-m", "tests.fuzz.guided", name, corpus]
    with open(log, "w") as out:
        done = subprocess.run([*command, *(f"-{k}={v}" for k, v in flags.items())], stdout=out, stderr=out)
    told = log.read_text(errors="replace")
    runs = re.findall(r"number_of_executed_units: (\d+)", told) or [0]
    edges = re.findall(r" cov: (\d+)", told) or [0]
    verdict = f"FAILED: see {log}" if done.returncode else "ok"
    print(f"{name:<14}{int(runs[-1]):>12,} executions{int(edges[-1]):>8,} edges  {verdict}", flush=True)
    return done.returncode == 0


parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("--seconds", type=int, default=60, help="for each target")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
arguments = parser.parse_args()
if arguments.seconds < 1:
    parser.error("--seconds must be at least 1")

root = Path(tempfile.mkdtemp(prefix="lidc-fuzz-"))
passed = [fuzz(name, arguments.seconds, arguments.seed, root) for name in dict.fromkeys(arguments.only)]
if not all(passed):
    sys.exit(f"The logs in {root} name the inputs that failed.")
shutil.rmtree(root)
