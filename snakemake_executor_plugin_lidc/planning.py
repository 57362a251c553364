"""Plans the lidc jobs for one job or group of Snakemake's, on Snakemake's main thread."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snakemake.benchmark import BenchmarkRecord, write_benchmark_records
from snakemake.io import is_flagged
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_lidc import deployment, python, rendering, resources, undeclared
from snakemake_executor_plugin_lidc.model import (
    OWN_FOLDER,
    Software,
    Step,
    Task,
    ancestors,
    is_system_path,
    normal,
)

_MAX_SCRIPT_BYTES = 2**20


class Planner:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow

    def plan(self, job: Any) -> list[list[Task]]:
        """Stages run in order. There is one stage of one task, unless a group's steps need different software."""
        layers = [list(layer) for layer in job.toposorted] if job.is_group() else [[job]]
        members = [member for layer in layers for member in layer]
        for member in members:
            self._workflow.async_run(_clear_outputs(member))
        pending = _Pending(self._workflow.dag)
        planned = {member: _plan_step(member, pending) for member in members}
        if software := _shared([one for _, one in planned.values()]):
            steps = [[planned[member][0] for member in layer] for layer in layers]
            return [[self._task(job, members, steps, software)]]
        if any(step.pipes or step.services for step, _ in planned.values()):
            raise WorkflowError(
                "steps that share a pipe or a service run as one job, so give them one `conda:`"
            )
        return [
            [self._task(one, [one], [[planned[one][0]]], planned[one][1]) for one in layer]
            for layer in layers
        ]

    def _task(self, job: Any, members: list[Any], layers: list[list[Step]], software: Software) -> Task:
        name = resources.name_of(members[-1])
        if job.is_group():
            name = f"group {job.groupid}: {name}" if not _is_for_pipes(members) else name
        is_ignored = not software.conda_file and any(member.rule.conda_env for member in members)
        unneeded = self._workflow.dag.get_unneeded_temp_files(job) if job.is_group() else ()
        return Task(
            layers,
            software,
            resources.options_of(job, members, name),
            [normal(path) for path in unneeded if path not in self._workflow.dag.targetfiles],
            self._workflow.execution_settings.keep_incomplete,
            "Its `conda:` was not used; to use it, add --sdm conda." if is_ignored else "",
        )


class _Pending:
    """Tells whether a step has yet to write a path. Most steps never ask, so the paths are listed on first use."""

    def __init__(self, dag: Any) -> None:
        self._dag = dag
        self._paths: set[str] | None = None

    def __call__(self, path: str) -> bool:
        if self._paths is None:
            self._paths = {normal(one) for job in self._dag.needrun_jobs() for one in job.products()}
        return path in self._paths


async def _clear_outputs(job: Any) -> None:
    """As Job.prepare does, which would also wait for inputs that the same group has yet to make."""
    await job.check_protected_output()
    await job.remove_existing_output()
    for path in job.output:
        if is_flagged(path, "update") and await path.exists():
            job.dag.workflow.persistence.backup_output(Path(path))


def _plan_step(job: Any, is_pending: _Pending) -> tuple[Step, Software]:
    outputs, logs = list(map(normal, job.output)), list(map(normal, job.log))
    updated = [path for path in _flagged(job, "update") if os.path.exists(path)]
    inputs = [*map(normal, job.input), *updated]
    for path in filter(is_system_path, (*outputs, *logs)):
        if not path.startswith("/dev/"):
            raise WorkflowError(f"a job cannot write to {path}; use another path, or add `localrule: True`")
    action = rendering.render(job)
    shell, command = rendering.in_shell(job, action.command)
    search = undeclared.Search(inputs, outputs + logs, resources.patterns_of(job, "lidc_exclude"), is_pending)
    search.add_patterns(resources.patterns_of(job, "lidc_include"))
    search.add_indexes()
    appended: set[str] = set()
    if job.is_shell:
        rest, appended = undeclared.split_appends(command)
        search.add_words(words := undeclared.words_of_command(rest))
        search.add_input_folders(words)
        for entered in undeclared.folders_entered(rest):
            search.add_words(words, entered)
        _check_variables(job, command)
    else:
        words = undeclared.words_of_source(action.source)
        texts = list(undeclared.strings_in(action.values, keys=()))
        words |= undeclared.words_of_strings(texts).union(*map(undeclared.words_of_command, texts))
        tables = [*action.values, job.rule.run_func.__globals__["config"]]
        keys = {*job.wildcards, *(key for word in words for key in re.findall(r"[\w.-]+", word))}
        settings = [table for table in tables if not isinstance(table, str | tuple)]
        values = [*undeclared.strings_in(list(job.params)), *undeclared.strings_in(settings, keys)]
        search.add_words({*undeclared.without_bare_folders(words, action.folder), *values}, action.folder)
    needs = [python.needs_of(frozenset(action.imports or ()), action.folder)]
    for path in search.scripts():
        if os.path.getsize(path) < _MAX_SCRIPT_BYTES:
            source, folder = Path(path).read_text(errors="replace"), os.path.dirname(os.path.abspath(path))
            search.add_words(
                undeclared.without_bare_folders(undeclared.words_of_source(source), folder), folder
            )
            needs.append(python.needs_of(frozenset(python.imports_of(source)), folder))
    search.found.update(normal(path) for one in needs for path in one.sources)

    if any(pin.startswith("matplotlib==") for one in needs for pin in one.pip):
        search.add_words(["matplotlibrc"])  # It looks for this in the working folder.

    software = Software(deployment.conda_file(job), deployment.image(job))
    runs_python = any(python.is_this_python(word) for word in words & {"python", "python3"})
    has_own = software.conda_file or software.image
    if job.is_run or (not has_own and (action.imports is not None or runs_python)):
        pins = frozenset(pin for one in needs for pin in one.pip)
        software = replace(software, python=python.SAME_VERSION, pip=pins)
    elif action.imports is not None and software.conda_file and not deployment.is_pinned(software.conda_file):
        software = replace(software, python="python")

    known = {*inputs, *outputs, *logs, *search.found}
    appended = {path for path in appended if known.isdisjoint((path, *ancestors(path)))}
    typed = map(os.fspath, (*job.input, *job.output, *job.log, *undeclared.strings_in(list(job.params))))
    folders = undeclared.folders_on_the_way({*words, *typed})
    step = Step(
        shell,
        command,
        rendering.variables(job),
        inputs,
        outputs,
        [path for path in logs if not path.startswith("/dev/")],
        sorted(path for path in search.found - set(inputs) if not is_system_path(path)),
        action.generated,
        _flagged(job, "pipe"),
        [path for path in _flagged(job, "touch") if path not in _flagged(job, "directory")],
        _flagged(job, "service"),
        touched_folders=sorted({*_flagged(job, "touch")} & {*_flagged(job, "directory")}),
        updated=updated,
        appended=() if job.is_shadow else sorted(appended),
        folders=sorted(folders),
        is_shadow=job.is_shadow,
        needs_library=action.imports is not None,
    )
    if job.benchmark:
        times_path, write = f"{OWN_FOLDER}/times/{job.jobid}", partial(_write_benchmark, job)
        step = replace(step, times_path=times_path, repeats=job.benchmark_repeats or 1, write_benchmark=write)
    return step, software


def _check_variables(job: Any, command: str) -> None:
    """A variable may hold a secret, so it is not sent unasked. Without it, the step might quietly do something else."""
    sent = {*rendering.variables(job), *resources.declared_variables(job.dag.workflow)}
    if names := " ".join(sorted(undeclared.variables_read(command) - sent)):
        raise WorkflowError(
            f"it reads {names} from your environment. To send that, add `--envvars {names}`; if not, unset it"
        )


def _flagged(job: Any, flag: str) -> list[str]:
    return [normal(path) for path in job.output if is_flagged(path, flag)]


def _is_for_pipes(members: list[Any]) -> bool:
    """Snakemake makes such a group itself, and gives it a random name."""
    return all(member.rule.group is None for member in members)


def _shared(needs: list[Software]) -> Software | None:
    """What serves all of them, if anything does."""
    pythons = {one.python for one in needs} - {None}
    if len({(one.conda_file, one.image) for one in needs}) > 1 or len(pythons) > 1:
        return None
    pins = frozenset(pin for one in needs for pin in one.pip)
    return replace(needs[0], python=next(iter(pythons), None), pip=pins)


def _write_benchmark(job: Any, times_s: list[float]) -> None:
    records = [BenchmarkRecord(running_time=time_s, input=job.input) for time_s in times_s]
    for record in records:
        record.jobid, record.rule_name, record.threads = job.jobid, job.rule.name, job.threads
        record.wildcards, record.params, record.resources = job.wildcards, job.params, job.resources
        record.process_gone = True  # Only the time was measured, which is no reason for a warning.
    job.benchmark.prepare()
    write_benchmark_records(records, str(job.benchmark), job.dag.workflow.output_settings.benchmark_extended)
