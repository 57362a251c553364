"""Turns a job of Snakemake's into a shell command here, so that its cluster never has to read the Snakefile.

Snakemake compiles each rule's action into a function. For `shell`, `script` and `wrapper` we call a copy of that
function in which the last call, the one that would start a process, only notes its command.
"""

import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from io import BytesIO
from types import FunctionType
from typing import Any

from snakemake import script as scripts
from snakemake import wrapper as wrappers
from snakemake.iocontainers import ResourceList
from snakemake.shell import shell
from snakemake.utils import format as snakemake_format
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_lidc import python, run_blocks
from snakemake_executor_plugin_lidc.model import OWN_FOLDER

JOB_TMPDIR = "/job/tmp"
_THREAD_VARIABLES = ("OMP_NUM", "GOTO_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM", "NUMEXPR_NUM")


@dataclass
class Action:
    command: str = ""
    generated: dict[str, bytes] = field(default_factory=dict)
    # Of a script: its text, and the folder that it is in.
    source: str = ""
    folder: str | None = None
    # Of a `run` block: its constants, and the global variables that it uses.
    values: list[object] = field(default_factory=list)
    # The modules that it imports, if it is Python.
    imports: set[str] | None = None


def render(job: Any) -> Action:
    rule, action = job.rule, Action()
    if rule.is_notebook or rule.is_cwl or rule.is_template_engine:
        raise WorkflowError("only shell, script, wrapper and run steps can be sent; add `localrule: True`")
    arguments = _arguments(job)

    def note_command(command: str, **variables: Any) -> None:
        action.command = snakemake_format(command, stepout=2, **variables)

    if job.is_run:
        path = f"{OWN_FOLDER}/steps/{job.jobid}.pickle"
        block = run_blocks.pack(rule.run_func, arguments)
        action.generated[path], action.values, action.imports = block.pickled, block.values, block.imports
        action.command = shlex.join(["python", "-c", run_blocks.LOADER, path, *python.search_path()])
    else:
        classes = {
            name: _noting(kind, action, job.jobid)
            for name, kind in vars(scripts).items()
            if isinstance(kind, type) and issubclass(kind, scripts.ScriptBase)
        }
        script = _with_globals(scripts.script, **classes)
        wrapper = _with_globals(wrappers.wrapper, script=script)
        try:
            _with_globals(rule.run_func, shell=note_command, script=script, wrapper=wrapper)(**arguments)
        except Exception as error:
            raise WorkflowError(error) from error
    # Snakefiles write `{sys.executable}` to get the Python that runs Snakemake.
    action.command = action.command.replace(sys.executable, "python")
    return action


def in_shell(job: Any, command: str) -> tuple[list[str], str]:
    """The words that start the job's shell, and the command between the workflow's prefix and suffix."""
    program = job.resources.get("shell_exec") or shell.get_executable() or "sh"
    whole = " ".join((shell._get_process_prefix(program), command, shell._process_suffix)).strip()
    return [os.path.basename(program), "-c"], whole


def variables(job: Any) -> dict[str, str]:
    """Those that Snakemake sets for each command."""
    threads = {f"{name}_THREADS": str(job.threads) for name in _THREAD_VARIABLES}
    return threads | dict.fromkeys(("TMP", "TEMP", "TEMPDIR"), JOB_TMPDIR)


def _arguments(job: Any) -> dict[str, Any]:
    workflow, parameters = job.dag.workflow, inspect.signature(job.rule.run_func).parameters
    unset = {name: None for name, one in parameters.items() if one.default is one.empty}
    return unset | {
        "input": job.input._plainstrings(),
        "output": job.output._plainstrings(),
        "log": job.log._plainstrings(),
        "params": job.params,
        "wildcards": job.wildcards,
        "threads": job.threads,
        "resources": ResourceList(fromdict=dict(job.resources.items()) | {"tmpdir": JOB_TMPDIR}),
        "rule": job.rule.name,
        "jobid": job.jobid,
        "is_shell": job.is_shell,
        "bench_iteration": 0 if job.benchmark else None,
        "basedir": None if job.is_run else job.rule.basedir,
        "sourcecache_path": workflow.sourcecache.cache_path,
        "runtime_sourcecache_path": workflow.sourcecache.runtime_cache_path,
    }


def _with_globals(function: Any, **names: object) -> Callable[..., Any]:
    return FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )


def _noting(kind: Any, action: Action, jobid: int) -> type:
    """One of Snakemake's kinds of script, made to fill in `action` where it would write and run the script."""

    class Noting(kind):
        def evaluate(self, edit: bool = False) -> None:
            path = f"{OWN_FOLDER}/steps/{jobid}.{self.path.get_filename()}"
            preamble, written = self.get_preamble(), BytesIO()
            action.source = self.source
            action.folder = os.path.dirname(os.path.abspath(self.local_path)) if self.is_local else None
            if issubclass(kind, scripts.PythonScript):
                action.imports = python.imports_of(self.source)
                # In place of this machine's folders of modules.
                extend = f"sys.path.extend({python.search_path(action.folder)!r});"
                preamble = re.sub(r"sys\.path\.extend\(\[.*?\]\);", lambda _: extend, preamble, count=1)
            self.write_script(preamble, written)
            action.generated[path] = written.getvalue()
            self.execute_script(path)

        def _execute_cmd(self, command: str, **variables: Any) -> None:
            action.command = snakemake_format(command, **variables | {"py_exec": "python"})

    return Noting
