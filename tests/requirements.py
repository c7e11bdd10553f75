"""Things that some tests need and a machine may lack. In CI, only a hub model may be missing."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = ROOT.parent / "shared"
SLOW = {"torch", "trl", "peft", "accelerate", "lean", "lake", "chromium", "chromedriver"}
SLOW |= {"trackio", "mlflow"}

running_quick_test = False  # conftest.py keeps this current.


def _only_with_all(name):
    if running_quick_test:
        pytest.fail(f"This test needs {name}. Mark it `slow`, so that it runs with --all.")


def _missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def module(name):
    if name.partition(".")[0] in SLOW:
        _only_with_all(name)
    try:
        return importlib.import_module(name)
    except ImportError:
        return _missing(f"needs the Python package {name}")


def program(name):
    if name in SLOW:
        _only_with_all(name)
    return shutil.which(name) or _missing(f"needs the program {name}")


def cuda_compiler():
    from grpox.runtime.hardware import has_cuda_plugin

    _only_with_all("NVIDIA's compiler")
    if not has_cuda_plugin():
        _missing("needs NVIDIA's compiler, from the cuda12 extra")


def shared(file):
    return SHARED / file if (SHARED / file).exists() else _missing(f"needs ../shared/{file}")


def gsm8k(file):
    folder = Path(os.environ.get("GSM8K_DIR", SHARED / "data" / "gsm8k"))
    path = folder / file
    return path if path.exists() else _missing(f"needs GSM8K's {file} in $GSM8K_DIR")


def hub_model(name=SMOL):
    from huggingface_hub import snapshot_download

    _only_with_all(name)
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:
        pytest.skip(f"needs the hub model {name}: {type(error).__name__}")
