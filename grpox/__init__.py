"""Group-relative reinforcement learning for language models, in JAX.

The names in `__all__` and those of `grpox.kernels` and `grpox.families` that docs/api.md lists
are public. Every other module is private, and may change in any release.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that `import grpox` loads neither JAX nor Transformers.
_PUBLIC = {
    "grpox.analysis.comparison": ("Comparison",),
    "grpox.analysis.statistics": ("Verdict",),
    "grpox.api.check": ("check",),
    "grpox.api.evaluate": ("evaluate",),
    "grpox.api.export": ("export",),
    "grpox.api.fit": ("fit",),
    "grpox.api.probe": ("probe",),
    "grpox.api.report": ("report",),
    "grpox.api.sample": ("sample",),
    "grpox.api.sweep": ("sweep",),
    "grpox.api.train": ("train", "Run"),
    "grpox.api.versus": ("versus",),
    "grpox.config.resolve": ("new_config",),
    "grpox.core.batch": ("Batch",),
    "grpox.core.callback": ("Callback", "Step"),
    "grpox.core.errors": ("UserError",),
    "grpox.core.example": ("Example", "Completion", "Feedback"),
    "grpox.core.method": ("Method",),
    "grpox.core.parts": (
        *("Stage", "Need", "Context", "Tokens", "Collector", "Transform", "Schedule"),
        *("Ratio", "Surrogate", "Modifier", "TokenMask", "Term", "Averaging", "Critic"),
    ),
    "grpox.core.rollouts": ("Rollouts",),
    "grpox.models.flow": ("Flow",),
    "grpox.probes.page": ("ProbeProfile",),
    "grpox.probes.probe": ("Probe",),
    "grpox.probes.verdicts": ("ProbeResult",),
    "grpox.rewards.spec": ("Reward",),
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'grpox' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
