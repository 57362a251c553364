"""docs/example.md, run as it stands, with real agents and Bowtie 2."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.lake.scenes import tree
from tests.processes import eventually
from tests.requirements import missing, need_program

PAGE = (Path(__file__).parents[2] / "docs" / "example.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.timeout(300)
def test_the_worked_example_equals_a_direct_run_and_repeats_only_the_failed_sample(sites, tmp_path):
    need_program("bowtie2")
    need_program("samtools")
    if not Path("/usr/share/doc/bowtie2/examples").exists():
        missing("Debian's bowtie2-examples")
    apps = {text.split()[1]: text for text in blocks("toml")}
    home, clusters = sites.org("uni-a", apps={}), [sites.org(name, "--cpu", 1, apps=apps) for name in "bcd"]
    sites.connect(home, *clusters)
    eventually(lambda: all(home.sees(cluster) == "alive" for cluster in clusters))

    def bash(script):
        env = home.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert re.search("a read `(.*)`", PAGE)[1] in bash("".join(blocks("sh")))
    direct = bash(
        "for reads in reads/*.fq; do bowtie2 -x index/lambda -U $reads | samtools sort -o $reads.bam; done\n"
        "samtools merge -o - reads/*.bam | samtools view"
    )
    assert bash("samtools view merged/all.bam") == direct
    assert direct.count("\n") == 10_000
    assert len(tree(tmp_path / "results")) == 12
    assert bash("samtools sort mapped/out.sam | samtools view") == bash("samtools view results/s1/out.bam")

    jobs = home.json("jobs")
    assert Counter((job["app"], job["state"]) for job in jobs) == {
        ("align", "Completed"): 6,
        ("sortidx", "Completed"): 6,
        ("merge", "Completed"): 1,
        ("map", "Completed"): 1,
        ("align", "Failed"): 1,
        ("sortidx", "Failed"): 1,
    }
    assert len({job["cluster"] for job in jobs if job["app"] == "align"}) > 1
    for site in clusters:
        assert len(re.findall(r"of uni-a/uploads/\S+/index\b", site.log.read_text())) <= 1
