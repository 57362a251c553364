"""A command with several steps under Apptainer. tests/tes runs them on Kubernetes."""

from dataclasses import replace

import pytest

from lidc_agent.apps.catalog import shipped
from lidc_agent.apps.command import for_job
from lidc_agent.apps.definition import read_app
from lidc_agent.apps.params import check_request
from lidc_agent.apps.steps import Step, encoded
from lidc_agent.backends import steps
from tests.backends.benches import logged, on_slurm, slurm_bench
from tests.lab import images


@on_slurm
@pytest.mark.long
def test_steps_run_in_order_each_in_its_image_until_one_fails(slurm, tmp_path):
    bench = slurm_bench(tmp_path / "it's here", apptainer=True)
    app = read_app(next(path for path in shipped() if path.stem == "command"))
    note = "sh", "-c", "cat /etc/registry >>seen; echo >>seen; exit $STATUS"
    plan = [
        Step(note, {"STATUS": status}, "/data/sub", ignore_error=status == "3")
        for status in ("3", "0", "4", "0")
    ]
    with (
        images.Registry(images.busybox(tmp_path / "a"), 0, 0) as first,
        images.Registry(images.busybox(tmp_path / "b"), 0, 0) as second,
    ):
        named = (first.image, second.image) * 2
        values = check_request(app.offer, {"steps": encoded(plan), "image": named, "volume": ("/data/sub",)})
        task = replace(bench.task("true", memory_mib=512), app=for_job(app, values), values=values)
        steps.install(task.workspace, values)
        ended = bench.run(task, setup=("export APPTAINER_NO_HTTPS=true",)).exit
    assert (ended.outcome, ended.exit_code) == ("failed", 4), logged(task)
    assert tuple((task.workspace.work / "data/sub/seen").read_text().split()) == named[:3]
