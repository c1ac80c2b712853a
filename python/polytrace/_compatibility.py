"""Stops an import under another PyTorch, where the extension would crash or fail to link."""

import torch

from . import _built_for


def _release(version: str) -> str:
    """Without "+cpu" or "+cu128": the builds of one release share their C++ interface."""
    return version.partition("+")[0]


if _release(torch.__version__) != _release(_built_for.TORCH):
    raise ImportError(
        f"polytrace was built for PyTorch {_built_for.TORCH}, and this is {torch.__version__}. "
        "Install a wheel for this release, build it again with `pip install --no-build-isolation "
        "--no-cache-dir --force-reinstall --no-deps PATH_OR_URL_OF_POLYTRACE`, "
        f"or go back with `pip install torch=={_release(_built_for.TORCH)}`."
    )
