"""Moves what a job made from a scratch folder to where a local run would have left it. These calls block."""

import filecmp
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lidc_agent import Job, LidcError
from snakemake_executor_plugin_lidc.ledger import Ledger
from snakemake_executor_plugin_lidc.model import Task

# What a job wrote beside inputs from other folders. Its declared outputs there have come back under other names.
_OUTSIDE = "lidc-outside"
# lidc adds this to the outputs of a job that has an environment.
_CONDA_LOCK = "lidc-conda.lock"
_APPENDING = threading.Lock()


def place(
    task: Task, job: Job, fetched: Path, began_ns: int, ledger: Ledger, warn: Callable[[str], None]
) -> None:
    """`began_ns` is when the job's inputs were read."""
    for path in task.updated:
        _remove_deleted(Path(path), fetched / task.sent_back_as(path), began_ns)
    placed = move_in(task, task.products, fetched)
    for path in task.appended:
        _append(fetched / path, Path(path))
    (fetched / _CONDA_LOCK).unlink(missing_ok=True)
    shutil.rmtree(fetched / _OUTSIDE, ignore_errors=True)
    side_files = []
    if not all(step.is_shadow for step in task.steps):
        side_files = [
            path for path in _files_in(fetched) if _may_write(path, task, fetched, began_ns, ledger, warn)
        ]
    move_in(task, [path for path in side_files if not _is_same(path, fetched)], fetched)
    for path in side_files:
        ledger.add(path, job.output(path))
    ledger.confirm(side_files)
    for path in placed:
        ledger.add(path, job.output(task.sent_back_as(path)), side_files)
    optional = set(task.logs)
    if missing := [path for path in task.products if path not in optional and not os.path.lexists(path)]:
        raise LidcError(f"job {job.id} ended well, and did not write {', '.join(missing)}")
    for step in task.steps:
        if step.times_path and step.write_benchmark:
            times = (fetched / step.times_path).read_text().replace(",", ".").split()
            step.write_benchmark(list(map(float, times)))


def move_in(task: Task, paths: Iterable[str], fetched: Path) -> list[str]:
    """Returns those that the job had made. A log may be inside a folder that is an output, so folders go first."""
    made = [path for path in sorted(set(paths)) if os.path.lexists(fetched / task.sent_back_as(path))]
    for path in made:
        if os.path.lexists(source := fetched / task.sent_back_as(path)):
            _move(source, Path(path).resolve() if path in task.updated else Path(path))
    return made


def _remove_deleted(folder: Path, returned: Path, began_ns: int) -> None:
    """Remove from an updated folder what the job was sent, and has removed from its own copy."""
    for path in list(folder.iterdir()) if folder.is_dir() and returned.is_dir() else ():
        if (returned / path.name).exists():
            _remove_deleted(path, returned / path.name, began_ns)
        elif path.lstat().st_ctime_ns > began_ns:
            continue
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _append(source: Path, target: Path) -> None:
    if source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        with _APPENDING, open(source, "rb") as added, open(target, "ab") as file:
            shutil.copyfileobj(added, file)
        source.unlink()


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():  # It is flagged `update`.
        for inner in source.iterdir():
            _move(inner, target / inner.name)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)


def _files_in(fetched: Path) -> Iterator[str]:
    """Hidden files stay behind, so that a cluster cannot plant a Git hook or change Snakemake's records."""
    for parent, folders, names in os.walk(fetched):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (
            os.path.relpath(Path(parent, name), fetched) for name in names if not name.startswith(".")
        )


def _is_same(path: str, fetched: Path) -> bool:
    return os.path.isfile(path) and filecmp.cmp(fetched / path, path, shallow=False)


def _may_write(
    path: str, task: Task, fetched: Path, began_ns: int, ledger: Ledger, warn: Callable[[str], None]
) -> bool:
    """A file that the step did not declare replaces only one that a step made."""
    if not os.path.lexists(path):
        return True
    inputs = {one for step in task.steps for one in step.inputs}
    if _is_same(path, fetched):
        return path not in inputs
    if os.path.exists(path) and not os.stat(path).st_mode & stat.S_IWUSR:
        raise LidcError(f"it changed {path}, which is write-protected")
    if ledger.origin_of(path):
        if os.stat(path).st_ctime_ns > began_ns:
            warn(
                f"lidc: steps that ran at the same time wrote {path}; it has only what the last of them wrote"
            )
        return True
    stems = (os.path.splitext(product)[0] for product in task.products)
    if path not in inputs and any(path.startswith(f"{stem}.") for stem in stems):
        return True  # Such as an output's index, from an earlier local run.
    raise LidcError(
        f"it changed {path}, which is not among its outputs, and lidc does not replace your own files. "
        "Add it to `output:`, remove it, or add `localrule: True`"
    )
