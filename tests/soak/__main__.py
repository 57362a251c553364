"""Runs seeds of the fault simulation, and exits 1 if any breaks a promise. `--first N --seeds 1 -v` replays one."""

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from lidc_agent.host.clock import monotonic
from tests.soak.checkers import violations
from tests.soak.overlay import make_templates
from tests.soak.signatures import remembering_signatures
from tests.soak.trial import run_trial

# A whole run takes hours, so one that is stopped early still tells what it covered.
TOTALS_EVERY = 50


def run(seed, root, verbose):
    try:
        with remembering_signatures():
            notes = run_trial(seed, root / "templates", root / str(seed))
    except Exception:
        return seed, [traceback.format_exc(limit=-4)], Counter()
    for item in (*notes.plans.values(), *notes.starts, *notes.refusals) if verbose else ():
        print(item)
    ends = Counter(plan.seen[-1].state for plan in notes.plans.values() if plan.id)
    return seed, violations(notes), notes.faults + ends + Counter(starts=len(notes.starts))


def stamp(record):
    record.at = monotonic()
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20_000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("-v", "--verbose", action="store_true")
    given, began, counts, broken = parser.parse_args(), time.monotonic(), Counter(), 0
    with tempfile.TemporaryDirectory(prefix="lidc-soak-") as root:
        logging.getLogger().addHandler(logging.NullHandler())
        make_templates(Path(root, "templates"))
        if given.verbose:
            logging.basicConfig(level="INFO", format="%(at)8.3f %(message)s", force=True)
            logging.getLogger().handlers[0].addFilter(stamp)
        seeds = range(given.first, given.first + given.seeds)
        gc.freeze()
        gc.set_threshold(100_000)
        with get_context("fork").Pool(given.processes, maxtasksperchild=200) as pool:
            for seed, found, counted in pool.imap(
                partial(run, root=Path(root), verbose=given.verbose), seeds
            ):
                counts, broken = counts + counted, broken + bool(found)
                for text in found:
                    print(f"seed {seed}: {text}", flush=True)
                if seed == seeds[-1] or (seed + 1) % TOTALS_EVERY == 0:
                    took_s = time.monotonic() - began
                    print(f"Seeds {given.first:,} to {seed:,} in {took_s:.0f} s; {broken} broke a promise.")
                    print(
                        ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())), flush=True
                    )
    sys.exit(bool(broken))
