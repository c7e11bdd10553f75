"""The digits of flow_grpo.py, with Flow-GRPO as its authors' code has it."""

import runpy
from pathlib import Path

digits = runpy.run_path(str(Path(__file__).with_name("flow_grpo.py")))["get_config"]


def get_config():
    return digits() | {"method": "flow_grpo_code"}
