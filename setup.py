"""Package metadata. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
TRACKIO = ["trackio>=0.47"]
MLFLOW = ["mlflow-skinny>=3.19", "sqlalchemy>=2.1", "alembic>=1.20"]  # These two for SQLite.

setup(
    name="grpox",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "grpox/__init__.py").read_text("utf-8"))[0],
    description="Group-relative reinforcement learning for language models, in JAX",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["grpox", "grpox.*"]),
    package_data={
        "grpox": ["py.typed", "analysis/templates/*", "rewards/execution/*.lean"],
        "grpox.environments": ["*.js"],
        "grpox.methods": ["records/*.toml"],
    },
    python_requires=">=3.11",
    # Each lower bound is a release that grpox has run on. JAX has no upper bound, since pip would
    # then downgrade an image's JAX beside its newer plugin, and the run would fall to the CPU.
    install_requires=[
        "jax>=0.10.2",
        "flax>=0.12.8",
        "optax>=0.2.8,<0.3",
        "orbax-checkpoint>=0.12.6,<0.13",
        "chex>=0.1.92",
        "numpy>=2.4",
        "transformers>=5.17,<6",
        "tokenizers>=0.23",
        "ml-collections>=1.1",
        "safetensors>=0.8",
        "huggingface-hub>=1.33",
        "jinja2>=3.1",
        "markupsafe>=3.0",
        "math-verify>=0.9,<0.10",
        "pebble>=5.2",
        "pyarrow>=25",
        "rich>=15",
        "scipy>=1.17",
        "etils[epath]>=1.14",
        "filelock>=4.0",
        "psutil>=7.2",
        "matplotlib>=3.11",
        "pillow>=12.3",
        "chardet>=7.8",
        "ijson>=3.6",
        "loky>=3.7",
        "tensorboard>=2.21",
    ],
    extras_require={
        "datasets": ["datasets>=5.2"],
        "reasoning-gym": ["reasoning-gym==0.1.25"],  # Its unsafe scorers are refused by name.
        "demos": ["scikit-learn>=1.9"],
        "miniwob": ["miniwob>=1.1,<2", "selenium>=4.51"],
        "wandb": ["wandb>=0.32"],
        "trackio": TRACKIO,
        "mlflow": MLFLOW,
        "tpu": ["jax[tpu]"],
        "cuda12": ["jax[cuda12]"],
        "cuda13": ["jax[cuda13]"],
        "cuda": ["jax[cuda12]"],
        "test": [
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "scikit-learn>=1.9",
            "datasets>=5.2",
            "wandb>=0.32",
            *TRACKIO,
            *MLFLOW,
            "reasoning-gym==0.1.25",
            "miniwob>=1.1,<2",
            "selenium>=4.51",
        ],
        "lint": ["ruff==0.17.8", "mypy==2.5.0"],
        "parity": ["torch==2.13.0", "trl==1.20.0", "peft>=0.22"],
    },
    entry_points={"console_scripts": ["grpox = grpox.cli.main:main"]},
)
