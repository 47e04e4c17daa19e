"""podtune's public names. `docs/api.md` describes them."""

import importlib
import sys
from pathlib import Path


def _import_own_packages() -> None:
    """A script's folder comes first on `sys.path`, where a train.py, model.py or data.py would hide ours."""
    root = Path(__file__).parent.parent
    sys.path.insert(0, str(root))
    try:
        for name in ("data", "model", "train"):
            found = getattr(importlib.import_module(name), "__file__", None)
            if not found or Path(found).resolve().parent != (root / name).resolve():
                raise ImportError(f"podtune has a package named {name}, and another is imported already. Rename that.")
    finally:
        sys.path.remove(str(root))


_import_own_packages()

from train import __version__ as __version__  # noqa: E402
from train.api import *  # noqa: E402, F403
from train.api import __all__ as __all__  # noqa: E402
