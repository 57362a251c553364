"""One job on two Slurm nodes, with a real Open MPI."""

import subprocess

import pytest

from lidc_agent.backends.slurm import batch, commands
from tests.backends.benches import bench_of_kind, logged, on_slurm, only
from tests.processes import SHELL_APP, eventually
from tests.requirements import need_program

SUM = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size;
    long part = 0, sum;
    char host[64];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (long n = rank + 1; n <= 1000; n += size) part += n;
    MPI_Reduce(&part, &sum, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("%s %s\n", host, access(argv[1], R_OK) ? "cannot" : "can");
    if (rank == 0) printf("%ld from %d ranks\n", sum, size);
    MPI_Finalize();
}
"""
# The lab runs as root, and its nodes claim more CPUs than the machine has.
MPIRUN = "mpirun --allow-run-as-root --bind-to none --mca mpi_yield_when_idle 1"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    (folder / "sum.c").write_text(SUM)
    subprocess.run([need_program("mpicc"), "sum.c", "-o", "sum"], cwd=folder, check=True)
    return folder / "sum"


@pytest.fixture
def bench(request, tmp_path):
    return bench_of_kind(request, tmp_path)


@on_slurm
def test_ranks_on_two_nodes_compute_a_sum_and_are_isolated_and_counted(slurm, sites, program):
    app = SHELL_APP.replace('"{script}"]', '"{script}", "{program}"]\nstdout = "sum.txt"').replace(
        "[resources]", 'program = { type = "file" }\n[resources]'
    )
    apps = {"sh.toml": app, "code.toml": SHELL_APP.replace('name = "sh"', 'name = "code"\nuser_code = true')}
    hpc = sites.org("hpc", "--backend", "slurm", "--cpu", 64, apps=apps, start=False)
    hpc.configure("slurm", 'partition = "main"\npoll = "1s"')
    home = sites.org("home", apps=apps)
    sites.connect(home, hpc.start())
    eventually(lambda: home.sees(hpc) == "alive")

    def said(*words):
        verdicts = home.json("submit", *words, "script=true", "--dry-run", status=1)
        return [verdict["reason"] for verdict in verdicts["clusters"]]

    local, too_many = said("sh", f"program={program}", "--nodes", 3)
    assert "cannot run one job on several nodes" in local
    assert too_many == "the job asks for 3 nodes with 1 CPU, 64MiB memory each, and it allows 2 of that size"
    hpc_only = hpc.json("submit", "code", "script=true", "--nodes", 2, "--dry-run", status=1)
    assert "mpi = true" in hpc_only["clusters"][1]["reason"]

    # Slurm counts whole seconds, and none for a job that starts and ends within the same one.
    script = f'script=install "$0" sum && {MPIRUN} ./sum {hpc.dir}/lidc.toml && sleep 1'
    size = "--nodes", 2, "--cpu", 2, "--mem", "512MiB"
    home.lidc("run", "sh", script, f"program={program}", *size, "--out", "out")
    lines = sorted((sites.root / "out/sum.txt").read_text().splitlines())
    assert lines == ["500500 from 4 ranks", *["node cannot"] * 2, *["node2 cannot"] * 2]
    [given], [received] = hpc.json("usage"), home.json("usage")
    [attempt] = hpc.json("usage", "--jobs")
    elapsed = slurm.run(
        "squeue", "--noheader", "--states=all", f"--jobs={attempt['backend_id']}", "--format=%M"
    )
    cpu_hours = 4 * commands.seconds(elapsed.strip()) / 3600
    assert given["cpu_hours"] == received["cpu_hours"] == pytest.approx(cpu_hours)


@pytest.mark.long
@only("slurm", "slurm-landlock")
def test_mpi_works_without_bubblewrap_too(bench, program):
    script = f'install "$0" sum && {MPIRUN} ./sum /nowhere'
    more = 'params.program.type = "file"'
    task = bench.task(
        ["sh", "-c", script, "{program}"], more, nodes=2, memory_mib=512, files={"program": program}
    )
    ended = bench.run(task, partition="main").exit
    assert (ended.outcome, ended.note) == ("succeeded", ""), logged(task)
    assert sorted(logged(task).splitlines()) == ["500500 from 2 ranks", "node cannot", "node2 cannot"]


@only("slurm-sandbox", "apptainer")
def test_the_launcher_gives_the_status_from_the_other_node_and_an_unused_node_is_noted(bench):
    using = bench.task('$OMPI_MCA_plm_rsh_agent node2 "hostname >host; exit 7"; echo $? $(cat host)', nodes=2)
    assert (bench.run(using, partition="main").exit.note, logged(using)) == ("", "7 node2\n")
    assert "mpirun" in bench.run(bench.task("true", nodes=2), partition="main").exit.note


@only("slurm-sandbox")
def test_a_node_has_a_slot_for_each_cpu_asked_for_and_its_step_ends_before_the_job(slurm, bench):
    task = bench.task("cat $LIDC_HOSTFILE", nodes=2, memory_mib=300)
    with slurm.changed("partition=main", "maxmempercpu=100", "maxmempercpu=0"):
        assert bench.run(task, partition="main").exit.outcome == "succeeded"
    assert logged(task) == "node slots=1\nnode2 slots=1\n"
    sacct = "sacct", "-nP", f"--jobs={batch.job_id(task.workspace)}.0", "--format=State,AllocCPUS"
    assert eventually(lambda: "RUNNING" not in (row := slurm.run(*sacct)) and row) == "COMPLETED|3\n"


@only("slurm-sandbox")
@pytest.mark.parametrize(
    ("on_node2", "cause"),
    [
        ("true", None),
        ("echo 'sync: out: Disk quota exceeded' >&2", "Disk quota exceeded"),
        ("kill -KILL 0", "one of its other nodes did not confirm the flush"),
    ],
)
def test_a_job_succeeds_only_once_each_node_has_flushed(bench, tmp_path, monkeypatch, on_node2, cause):
    (tmp_path / "bin").mkdir()
    note = f'[ "$1" != -f ] || [ -e exit ] || [ ! -s work/out ] || echo $SLURMD_NODENAME >>{tmp_path}/flushed'
    (tmp_path / "bin/sync").write_text(f"#!/bin/sh\n{note}\n[ $SLURMD_NODENAME != node2 ] || {on_node2}\n")
    (tmp_path / "bin/sync").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    task = bench.task('$OMPI_MCA_plm_rsh_agent node2 "hostname >out"', nodes=2)
    ended = bench.run(task, partition="main").exit
    assert (tmp_path / "flushed").read_text().split() == ["node", "node2"]
    assert ended.outcome == ("lost" if cause else "succeeded")
    assert not cause or f"could not be saved: {cause};" in ended.reason
