"""docs/examples and the programs in docs/frameworks.md, run as they stand."""

import json
import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from tests.processes import unpack_genomes

pytestmark = pytest.mark.xdist_group("lenders")
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def example(site, name, *words):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *words], env=site.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_logistic_regression_finds_the_same_weights_on_warm_executors_as_in_jobs(lenders):
    lines = example(lenders[0], "logistic_regression.py", "--iterations", "5")
    warm, cold = (json.loads(line[line.index("[") :]) for line in lines)
    assert warm == cold
    assert all(lower < higher for lower, higher in pairwise(warm))


def test_a_dask_graph_is_computed_on_the_pool(lenders, tmp_path):
    unpack_genomes(tmp_path)
    before, genome = (
        len(lenders[0].json("jobs")),
        "".join((tmp_path / "lambda.fa").read_text().splitlines()[1:]),
    )
    counts = Counter(genome[start : start + 6] for start in range(len(genome) - 5))
    best = sorted(counts.items(), key=lambda pair: pair[::-1], reverse=True)[:5]
    assert example(lenders[0], "dask_graph.py", tmp_path / "lambda.fa", "b") == [f"{k} {n}" for k, n in best]
    assert len(lenders[0].json("jobs")) > before


def test_the_manuals_programs_run(lenders, tmp_path):
    printed = []
    for program in re.findall(
        r"```python\n(.*?)```", (EXAMPLES.parent / "frameworks.md").read_text(), re.DOTALL
    ):
        (tmp_path / "mine.py").write_text(program)
        printed += example(lenders[0], tmp_path / "mine.py")
    assert printed == ["333283335000", "[('kidney', 6), ('rice', 4), ('tumour', 6)]"]
