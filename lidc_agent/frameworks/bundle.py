"""The executor as a zip application, so that a cluster's Python needs nothing installed."""

import sys
import zipfile
from pathlib import Path

import cloudpickle
import msgpack

from lidc_agent import executor

# msgpack without its compiled part falls back on plain Python.
_PACKAGES = {"lidc_executor": executor, "cloudpickle": cloudpickle, "msgpack": msgpack}
# Written in syntax that every Python version can parse.
_MAIN = f"""import sys
if sys.version_info[:2] != {sys.version_info[:2]}:
    told = "it runs Python %d.%d, and this program %d.%d; they must be the same"
    sys.exit(told % (sys.version_info[:2] + {sys.version_info[:2]}))
from lidc_executor.worker import main
main()
"""


def write_bundle(folder: Path) -> Path:
    """The same bytes each time, so that it is uploaded and cached once."""
    with zipfile.ZipFile(path := folder / "executor.pyz", "w") as bundle:
        bundle.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for name, package in _PACKAGES.items():
            for source in sorted(Path(package.__path__[0]).glob("*.py")):
                bundle.writestr(
                    zipfile.ZipInfo(f"{name}/{source.name}"), source.read_bytes(), zipfile.ZIP_DEFLATED
                )
    return path
