"""The mean advantage is logged, and the user is told where it can push on the answers' length."""

import numpy as np
import pytest

from grpox.build.method import make_method
from grpox.config import resolve
from grpox.core.batch import Batch
from grpox.training.metrics import of_batch

BY_SEQUENCE, BY_TOKEN = {"averaging.mode": "sequence_mean"}, {"averaging.mode": "token_mean"}


@pytest.mark.parametrize(
    ("name", "settings", "cautioned"),
    [
        ("grpo", {}, False),
        ("grpo", {"advantage.baseline": "none"}, True),
        ("gdepo", {}, True),
        ("gdepo", BY_TOKEN, False),
        ("gdepo", {"gdepo_advantage.enabled": False}, False),
        ("riskpo", {}, False),
        ("riskpo", BY_SEQUENCE, True),
        ("riskpo", BY_SEQUENCE | {"riskpo.baseline": True}, False),
        ("s_grpo", {}, True),
        ("s_grpo", BY_TOKEN, False),
        ("scalerl", {}, False),
    ],
)
def test_the_caution_names_the_token_mean(name, settings, cautioned):
    warnings = []
    config = resolve.resolve(resolve.read({"method": {"name": name} | settings}))
    make_method(config, warnings.append)
    assert sum("averaging.mode=token_mean" in warning for warning in warnings) == cautioned


def test_every_trained_row_counts_once_in_the_mean_advantage():
    batch = Batch.from_rewards([0] * 4, lengths=[1, 2, 0, 2])
    batch = batch.replace(valid=np.array([[True, True, True, False]]))
    by_row = batch.replace(advantages=np.float32([[1, -4, 9, 9]]))
    by_token = batch.replace(advantages=np.float32([[[1, np.nan], [-3, -5], [9, 9], [9, 9]]]))
    assert of_batch(by_row)["advantage/mean"] == of_batch(by_token)["advantage/mean"] == -1.5
    assert of_batch(by_row.replace(valid=batch.valid & False))["advantage/mean"] == 0
