"""Images through the sampler, the training pass and a run's folder."""

import dataclasses

import numpy as np
import pytest

import grpox
from grpox.core.batch import Batch
from grpox.core.errors import UserError
from grpox.models import sharding
from grpox.policies import images as image_encoder
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.images.support import ROWS, SEEING, image, prompts, train

TEXT_ALONE = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"


def packed(seeds, changes=None):
    backbone, found = prompts([{"question": "qq", "image": image(s)} for s in seeds], changes)
    ids = list(map(found.ids, range(len(seeds))))
    return pack_of(backbone.policy([found]), ids)


def pack_of(policy, ids):
    batch = Batch.from_rewards(np.zeros((len(ids), 1)))
    policy = dataclasses.replace(policy, mesh=sharding.make_mesh((1, 1, 1)))
    (microbatch,) = policy.microbatches(ids, batch, batch.valid)
    return microbatch.pack


def test_only_equal_pixels_share_slots():
    def slots(*arguments):
        return np.count_nonzero(packed(*arguments).tree.ends)

    assert slots([1, 2, 1]) == slots([1, 2]) == 2 * slots([1]) - 2  # 2 tokens precede the image.
    assert slots([1, 2], {"data.images": "blank"}) == slots([1])


def test_the_tower_runs_once_an_image_and_the_cache_is_bounded(monkeypatch):
    encode, calls = image_encoder.tower.encode, []
    monkeypatch.setattr(image_encoder.tower, "encode", lambda *x: calls.append(1) or encode(*x))
    monkeypatch.setattr(image_encoder, "_CACHE", image_encoder._Cache())
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 2 * 4 * 32 * 4)  # Two images.
    packed([1, 2, 1])
    packed([2, 1])
    assert len(calls) == 2
    small = packed([1, 2, 3])
    assert len(calls) == 3 and len(image_encoder._CACHE.arrays) == 2
    np.testing.assert_array_equal(packed([1, 2, 3]).features, small.features)


def test_a_pack_of_text_alone_has_the_shape_of_one_with_images():
    backbone, found = prompts(["qq"])
    pack = pack_of(backbone.policy([found]), [found.ids(0)])
    assert pack.features.shape == (*pack.ids.shape, 32) and not pack.features.any()


@pytest.mark.slow
def test_scores_depend_on_the_image_and_not_on_the_mesh():
    rows = [{"question": "q", "image": image(seed)} for seed in (1, 2)]
    _, batch = support.make_batch()
    batch = batch.replace(tokens=batch.tokens[[0, 0]], lengths=batch.lengths[[0, 0]])
    scores = []
    for mesh in ({"data": 1, "fsdp": 1}, {"data": 2, "fsdp": 1, "tensor": 2}):
        backbone, found = prompts(rows, {"mesh": mesh})
        policy, ids = backbone.policy([found]), [found.ids(0), found.ids(1)]
        scores.append(policy.score(backbone.load_weights(), ids, batch, batch.valid, 1.0))
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert np.abs(scores[0][0] - scores[0][1]).max() > 1e-2


@pytest.mark.slow
def test_a_run_resumes_exactly_shows_its_images_and_serves_as_a_model(tmp_path):
    given = {"method": "vsgrpo", "eval.data": ROWS, "eval.samples": 4, "eval.limit": 4}
    whole = train(tmp_path / "whole", given, steps=4)
    train(tmp_path / "parts", given | {"eval.data": None}, steps=2)
    parts = train(tmp_path / "parts", given, steps=4)
    assert all(row["grad_norm"] > 0 for row in whole.metrics)
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)
    support.assert_trees_close(*(support.saved_weights(run.workdir) for run in (parts, whole)), 0)
    assert 'alt="An image of the prompt"' in (tmp_path / "whole/report.html").read_text()

    folder = RunFolder(whole.workdir)
    logged = [row["completion"] for row in folder.read("evaluations") if row["step"] == 4]
    settings = {"data": ROWS[:4], "reward": support.odd_first_token, "mesh": {"data": 1, "fsdp": 1}}
    _, again = grpox.evaluate(model=str(whole.workdir), **settings)
    assert [row["completion"] for row in again] == logged

    other = [ROWS[0] | {"images": [image(77)]}, *ROWS[1:]]
    with pytest.raises(UserError, match="the data's hash"):
        train(tmp_path / "whole", given | {"data": other}, steps=5)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model.image_size": 0}, "has images, but the model reads only text"),
        ({"environment.tools": [len]}, "which an episode cannot show"),
        ({"prompt.system": "<image>"}, "1 places for an image, but there are 2"),
        ({"prompt.chat_template": TEXT_ALONE}, "holds <image> 0 times"),
        ({"model.image_size": 20}, "multiple of 8"),
    ],
)
def test_what_cannot_show_the_images_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, changes)


def test_a_scorer_is_not_fitted_on_images(tmp_path):
    rows = [row | {"image": image(1)} for row in support.PREFERENCES]
    with pytest.raises(UserError, match="which no scorer reads"):
        support.fit(tmp_path, "bradley_terry", SEEING | {"data": rows})
