"""One target under atheris: `python -m tests.fuzz.guided TARGET [libFuzzer's arguments]`."""

import sys
from random import Random

import atheris

with atheris.instrument_imports(include=["lidc_agent"]):
    from tests.fuzz.damage import damaged
    from tests.fuzz.targets import TARGETS


def mutate(data, most_bytes, seed):
    return (damaged(data, Random(seed)) if seed % 2 else atheris.Mutate(data, most_bytes))[:most_bytes]


def run(data):
    try:
        TARGETS[name](data)
    except Exception:
        # libFuzzer does not always save the input that failed.
        print(f"To replay it: TARGETS[{name!r}]({data!r})", file=sys.stderr, flush=True)
        raise


name = sys.argv.pop(1)
atheris.Setup(sys.argv, run, custom_mutator=mutate)
atheris.Fuzz()
