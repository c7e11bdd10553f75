"""Settings for every test: four CPU devices, and no writing to the user's own caches."""

import os
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "grpox-tests")
)
os.environ.setdefault("WANDB_MODE", "offline")
