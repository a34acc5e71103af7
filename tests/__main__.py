"""The entry point of Bazel's test targets."""

import os
import sys

import pytest

if __name__ == "__main__":
    # This folder holds a `legacy_compat` of its own, which must not hide the real one.
    sys.path[0] = os.getcwd()
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
