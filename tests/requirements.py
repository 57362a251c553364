"""Tests that need a program or a package: skipped without it, except in CI, where they fail."""

import os
import shutil

import pytest


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is not installed, and CI must run this test")
    pytest.skip(f"{what} is not installed")


def need_program(name):
    return shutil.which(name) or missing(name)
