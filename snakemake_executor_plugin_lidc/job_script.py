"""Writes the bash script that a job runs: it makes the folders, runs the steps, and readies the outputs."""

import os
from collections.abc import Sequence
from shlex import join, quote

from snakemake_executor_plugin_lidc.model import OWN_FOLDER, Step, Task, is_system_path

# The limits of `exec`. Linux allows one argument 128 KiB.
_ARGUMENT_CHARS, _COMMAND_BYTES = 4000, 60_000
# A link's target may not come back, so the link gives way to a copy of it, unless it leads to a folder above it.
_COPY_LINKS = """\
copy_links() {
  for link; do
    if [ -L "$link" ]; then
      target=$(realpath "$link") && [ -e "$target" ] || continue
      case $(realpath "${link%/*}")/ in "${target%/}"/*) continue; esac
      rm "$link"
      cp -R "$target" "$link"
    elif [ -d "$link" ]; then
      while IFS= read -rd '' inner; do copy_links "$inner"; done < <(find "$link" -type l -print0)
    fi
  done
}"""


def command_of(task: Task) -> tuple[list[str], dict[str, bytes]]:
    """The job's arguments, and the files that hold what is too long for them."""
    files: dict[str, bytes] = {}
    script = _script(task, files)
    if len(script.encode()) > _COMMAND_BYTES:
        files[f"{OWN_FOLDER}/job.sh"] = script.encode()
        script = f". {OWN_FOLDER}/job.sh"
    # A command that names the user's folder sees its own at that path, as $PWD and workflow.basedir expect.
    name = "snakemake" if is_system_path(os.getcwd()) else f"snakemake:{os.getcwd()}/"
    if len(script) <= _ARGUMENT_CHARS:
        return ["bash", "-c", script, name], files
    parts = [script[start : start + _ARGUMENT_CHARS] for start in range(0, len(script), _ARGUMENT_CHARS)]
    return ["bash", "-c", 'eval "$(printf %s "$@")"', name, *parts], files


def _script(task: Task, files: dict[str, bytes]) -> str:
    steps, products = task.steps, task.products
    moved = {path: to for path in products if (to := task.sent_back_as(path)) != path}
    written = [path for step in steps for path in (*step.outputs, *step.logs, step.times_path) if path]
    parents = {os.path.dirname(path) for path in (*written, *moved.values(), *task.appended)} - {""}
    folders = sorted(parents.union(*(step.folders for step in steps)))
    lines = ["set -e", _COPY_LINKS, *_on_each("mkdir -p", folders)]
    lines += _on_each("mkfifo", [path for step in steps for path in step.pipes])
    if moved:
        moves = (f"[ ! -e {quote(path)} ] || mv -- {join([path, to])}" for path, to in moved.items())
        lines += ["bring_in() {", *moves, "}", "trap bring_in EXIT"]
    unneeded = [*task.unneeded, *(path for step in steps for path in (*step.pipes, *step.services))]
    for number, layer in enumerate(task.layers, 1):
        lines += _layer(layer, files)
        # Snakemake would create these only when the whole group has ended, and the lake would not have them.
        lines += _on_each("mkdir -p", [path for step in layer for path in step.touched_folders])
        lines += _on_each("touch", [path for step in layer for path in step.touched])
        if later := [step for one in task.layers[number:] for step in one]:
            # As in a local run, a temporary file goes once its last reader has ended.
            read = {path for step in later for path in (*step.inputs, *step.outputs)}
            done = [path for path in unneeded if path not in read]
            lines += _on_each("copy_links", products) + _on_each("rm -rf", done) if done else []
    lines += [*_on_each("copy_links", products), *_on_each("rm -rf", unneeded)]
    return "\n".join(lines) + "\n"


def _layer(steps: Sequence[Step], files: dict[str, bytes]) -> list[str]:
    """The first step to fail ends the job, since the other end of its pipe would wait for ever."""
    if len(steps) == 1:
        return [_run(steps[0], files)]
    lines = ["services=()"]
    for step in sorted(steps, key=lambda step: not step.services):
        if step.services:
            lines.append(f"{_run(step, files)} & services+=($!)")
            lines += (f"until [ -e {quote(path)} ]; do kill -0 $!; sleep 0.1; done" for path in step.services)
        else:
            lines.append(
                f'{{ {_run(step, files)} || {{ echo "exit status $?" >&2; kill $$; }}; }} & steps+=($!)'
            )
    return [
        "trap 'exit 1' TERM; steps=()",
        *lines,
        'wait "${steps[@]}"',
        'kill "${services[@]}" 2>/dev/null || :',
    ]


def _run(step: Step, files: dict[str, bytes]) -> str:
    words = [*step.shell, step.command]
    if len(step.command.encode()) > _COMMAND_BYTES:
        files[path := f"{OWN_FOLDER}/command-{len(files)}"] = step.command.encode()
        words = [step.shell[0], path]
    line = " ".join([*(f"{name}={quote(value)}" for name, value in step.env.items()), join(words)])
    if step.times_path:
        timed = f"{{ time {line} 2>&3 3>&-; }} 3>&2 2>>{step.times_path} || exit"
        return f"(TIMEFORMAT=%R; for ((n = 0; n < {step.repeats}; n++)); do {timed}; done)"
    return line


def _on_each(command: str, paths: Sequence[str]) -> list[str]:
    """With ./ in front, no path is taken for an option."""
    return [f"{command} {join(os.path.join('.', path) for path in paths)}"] if paths else []
