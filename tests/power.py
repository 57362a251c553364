"""Power cuts for code that runs on the real disk, outside the simulator."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from simulator.durability import Durability


class WorstLuck:
    """Whatever was not synced is lost."""

    def random(self):
        return 0

    def choice(self, options):
        return options[-1]


def opened_path(descriptor):
    return Path(os.readlink(f"/proc/self/fd/{descriptor}"))


@contextmanager
def power_cut_after(root):
    """Of what the block writes under `root`, only what it has synced is left."""
    files = Durability(root, WorstLuck())
    with patch.object(os, "fsync", lambda descriptor: files.flush(opened_path(descriptor))):
        yield
    files.cut_power()
