"""The rules that every family keeps. A new one needs only an entry in `examples.CONFIGS`."""

import dataclasses

import numpy as np
import pytest

from grpox.core.batch import Batch
from grpox.models.families.registry import FAMILIES
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.engine.test_prefixes import model, roomy
from tests.episodes import games
from tests.models import examples

GAP = "sampling/sampling_logp_difference/max"
# A gradient's rounding stays small in the weights, where Adam would blow it up.
PLAIN_DESCENT = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1}


def test_every_family_has_an_example():
    with_own_tests = {"idefics3"}  # It reads images, and its decoder is another family's.
    assert {family.model_type for family in FAMILIES} - examples.CONFIGS.keys() == with_own_tests


@pytest.mark.parametrize("name", examples.DISTINCT)
@pytest.mark.slow
def test_branches_agree_with_the_trainer_whose_packed_rows_do_not_see_each_other(name):
    """The rows share beginnings of many lengths, and each was sampled on its own."""
    policy, weights, _ = model(name)
    _, requests, results = roomy(name)
    rows = [np.append(r.prefix, result.tokens) for r, result in zip(requests, results, strict=True)]
    lengths = np.array([[len(row)] for row in rows])
    batch = Batch.from_rewards(np.zeros(lengths.shape), lengths=lengths, max_tokens=64)
    for tokens, row in zip(batch.tokens, rows, strict=True):
        tokens[0, : len(row)] = row
    prompts = [request.prompt for request in requests]
    policy = dataclasses.replace(policy, microbatch_rows=3)
    scores = {t: policy.score(weights, prompts, batch, batch.valid, t) for t in (1.0, 0.7)}
    for index, (request, result) in enumerate(zip(requests, results, strict=True)):
        logps = scores[request.sampling.temperature][index, 0, : lengths[index, 0]]
        np.testing.assert_allclose(result.logps, logps[len(request.prefix) :], atol=1e-4)


# A recurrent state, a window, experts and learned positions. The test above covers every family.
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "qwen3_moe", "gpt2"])
@pytest.mark.slow
def test_episodes_agree_with_the_trainer_on_any_mesh_and_resume_exactly(name, tmp_path):
    settings = examples.write_checkpoint(name, tmp_path / "model") | PLAIN_DESCENT
    whole = games.train(tmp_path / "whole", settings, steps=2)
    games.train(tmp_path / "parts", settings, steps=1)
    parts = games.train(tmp_path / "parts", settings, steps=2)
    on_mesh = games.train(tmp_path / "mesh", settings | {"mesh.fsdp": 2, "mesh.tensor": 2}, steps=2)

    for row in whole.metrics + on_mesh.metrics:
        assert row[GAP] < 1e-4 and row["grad_norm"] > 0 and row["episodes/turns"] > 1
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)
    weights = support.saved_weights(whole.workdir)
    support.assert_trees_close(support.saved_weights(parts.workdir), weights, 0)
    support.assert_trees_close(support.saved_weights(on_mesh.workdir), weights, 1e-5)
    texts = [
        [row["completion"] for row in RunFolder(run.workdir).read("completions")]
        for run in (whole, parts, on_mesh)
    ]
    assert texts[0] == texts[1] == texts[2]
    norms = [[row["grad_norm"] for row in run.metrics] for run in (whole, on_mesh)]
    np.testing.assert_allclose(*norms, rtol=1e-4)


@pytest.mark.slow
def test_a_tensor_axis_may_exceed_the_key_value_heads(tmp_path):
    settings = examples.write_checkpoint("qwen3_5", tmp_path / "model") | PLAIN_DESCENT
    alone = games.train(tmp_path / "alone", settings, steps=1)
    on_four = games.train(tmp_path / "four", settings | {"mesh.tensor": 4}, steps=1)
    assert on_four.metrics[0][GAP] < 1e-4
    support.assert_trees_close(*(support.saved_weights(r.workdir) for r in (on_four, alone)), 1e-5)
