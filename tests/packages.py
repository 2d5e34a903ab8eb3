"""For tests that need another package."""

import importlib.util

import pytest


def needs(package):
    """A mark, since a skip from within the test would leave its fixture without a kernel call."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")
