"""A test that needs a program, a package, a right or a kernel feature is skipped without it, and fails in CI."""

import os
import shutil
import subprocess

import pytest


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must run this test, which needs {what}")
    pytest.skip(f"needs {what}")


def need_ndn_program(name):
    """NFD and its tools are built from source, which CI does not do. So these tests are skipped there too."""
    return shutil.which(name) or pytest.skip(f"needs {name}")


def need_program(name):
    return shutil.which(name) or missing(name)


def need_root(purpose):
    """With the right to make mount namespaces, which root in a container may lack."""
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        missing(f"root, {purpose}")
