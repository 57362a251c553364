"""Pickles a `run` block with the values and functions of the Snakefile that it uses.

Reading the Snakefile again at the cluster would need every file that it looks at, and a `glob_wildcards` there
would quietly find other samples. A pickle carries what the Snakefile found here.
"""

import dis
import pickletools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO, IOBase
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import snakemake.workflow
from snakemake.checkpoints import Checkpoints
from snakemake.common import Rules
from snakemake.io import AnnotatedString, _IOFile
from snakemake.shell import shell
from snakemake_interface_common.exceptions import WorkflowError

# Its arguments are the pickle and the places of modules.
LOADER = """\
import pickle, sys
sys.path += sys.argv[2:]
from snakemake.shell import shell
with open(sys.argv[1], "rb") as file:
    block, arguments, names, shell._process_prefix, shell._process_suffix, program = pickle.load(file)
shell.executable(program)
block.__globals__.update(names)
block(**arguments)
"""


@dataclass(frozen=True)
class Packed:
    pickled: bytes
    # The constants in its code, and the global variables that it uses.
    values: list[object]
    imports: set[str]


def pack(block: FunctionType, arguments: dict[str, Any]) -> Packed:
    settings = shell._process_prefix, shell._process_suffix, Path(shell.get_executable() or "sh").name
    names: dict[str, object] = {}
    tried = set(block.__code__.co_varnames)
    while True:
        try:
            packed = _dump((block, arguments, names, *settings))
        except Exception as error:
            raise WorkflowError(
                f"its run block uses something that cannot be sent ({error}). Work that out in `params:`, "
                "or add `localrule: True`"
            ) from error
        # shell("{NAME}") looks up a global variable that the code itself never names.
        texts = (text for _, text, _ in pickletools.genops(packed.pickled) if isinstance(text, str))
        braced = {name for text in texts for name in re.findall(r"\{(\w+)", text)}
        if not (new := (braced & block.__globals__.keys()) - tried):
            return replace(packed, values=[*packed.values, *names.values()])
        tried |= new
        for name in new:
            with suppress(Exception):  # It may only be a helper's local variable that has the same name.
                _dump(block.__globals__[name])
                names[name] = block.__globals__[name]


def _dump(value: object) -> Packed:
    file = BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Packed(file.getvalue(), pickler.values, {name.partition(".")[0] for name in pickler.imports})


class _Pickler(cloudpickle.Pickler):
    """Notes the modules that loading and running will import, and the values in which the code may name a file."""

    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.imports: set[str] = set()
        self.values: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _IOFile | AnnotatedString):
            return str, (str.__str__(value),)
        if isinstance(value, snakemake.workflow.Workflow):
            plain = {
                name: getattr(value, name) for name in ("basedir", "workdir_init", "main_snakefile", "config")
            }
            return SimpleNamespace, (), plain | ({"cores": value.cores} if value._cores else {})
        if isinstance(value, Rules):
            return SimpleNamespace, (), {name: _files_of(rule) for name, rule in value._rules.items()}
        if isinstance(value, Checkpoints | IOBase) and not isinstance(value, BytesIO):
            raise TypeError("`checkpoints`" if isinstance(value, Checkpoints) else "an open file")
        is_from_snakefile = isinstance(value, FunctionType) and isinstance(
            value.__globals__.get("rules"), Rules
        )
        if is_from_snakefile or (isinstance(value, FunctionType | type) and value.__module__ is None):
            # The Snakefile defined it. It would be found in snakemake.workflow, and be pickled as a mere name.
            value.__module__ = "__main__"
        if isinstance(value, FunctionType) and value.__module__ == "__main__":
            self.values += (value.__globals__.get(name) for name in value.__code__.co_names)
        if isinstance(value, CodeType):
            self.values += value.co_consts
            self.imports.update(_imported_by(value))
        elif isinstance(value, ModuleType):
            self.imports.add(value.__name__)
        else:
            self.imports.add(str(getattr(value, "__module__", None) or type(value).__module__))
        return super().reducer_override(value)


def _files_of(rule: Any) -> SimpleNamespace:
    return SimpleNamespace(output=rule.output._plainstrings(), log=rule.log._plainstrings())


def _imported_by(code: CodeType) -> Iterator[str]:
    return (one.argval for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME")
