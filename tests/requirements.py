"""Things that some tests need and a machine may lack. In CI, only a hub model may be missing."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return _missing(f"needs the Python package {name}")


def program(name):
    return shutil.which(name) or _missing(f"needs the program {name}")


def gsm8k(file):
    folder = Path(os.environ.get("GSM8K_DIR", ROOT.parent / "shared" / "data" / "gsm8k"))
    path = folder / file
    return path if path.exists() else _missing(f"needs GSM8K's {file} in $GSM8K_DIR")


def hub_model(name=SMOL):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:
        pytest.skip(f"needs the hub model {name}: {type(error).__name__}")
