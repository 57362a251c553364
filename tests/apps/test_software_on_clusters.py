"""The software behind an app, on real Slurm and Kubernetes."""

import asyncio
import re

from tests.backends.benches import kubernetes_bench, on_kubernetes, on_slurm, slurm_bench
from tests.lab import images
from tests.lab.namespaces import sh


async def identified(backend, app):
    """A node reports its images some time after it gets them."""
    async with asyncio.timeout(120):
        while (software := await backend.identify(app)) is None:
            await asyncio.sleep(0.5)
    return software


@on_slurm
def test_on_slurm_the_program_that_a_setup_line_loads_counts(slurm, tmp_path):
    bench, tool = slurm_bench(tmp_path), tmp_path / "tool"
    tool.write_text("#!/bin/sh\necho 1\n")
    tool.chmod(0o755)
    app, backend = bench.task(["tool"]).app, bench.make(setup=(f"export PATH={tmp_path}:$PATH",))
    before = asyncio.run(backend.identify(app))
    assert before and asyncio.run(backend.identify(app)) == before
    tool.write_text("#!/bin/sh\necho 2\n")
    assert asyncio.run(backend.identify(app)) not in (before, None)


@on_kubernetes
def test_on_kubernetes_the_image_that_the_nodes_hold_is_the_one_that_the_pod_ran(space):
    bench = kubernetes_bench(space)
    tag = space.cluster.load("docker.io/library/tool:1", images.busybox)
    # A pull records the image's digest as a name too, which an import does not.
    ctr = "nsenter", "-t", space.cluster.init.pid, "-m", "-n", "-p", "ctr", "-n", "k8s.io", "images"
    [digest] = re.findall(r"sha256:\w{64}", sh(*ctr, "list", f"name=={tag}"))
    sh(*ctr, "tag", tag, f"docker.io/library/tool@{digest}")
    task = bench.task("true", image="tool:1")

    async def scenario():
        async with bench.following(task) as follower:
            assert (await follower.end).outcome == "succeeded"
            software = await identified(follower.backend, task.app)
            assert follower.backend.has_run(task.workspace, software)
            assert not follower.backend.has_run(task.workspace, "sha256:" + "0" * 64)

    asyncio.run(scenario())
