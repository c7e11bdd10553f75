"""Checkpoints whose config ties the head to the embedding, but which store `lm_head.weight`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import grpox
from grpox.build.models import open_model
from grpox.config.schema import ModelConfig
from grpox.models import checkpoint_io, sharding
from grpox.models.source import read_json, write_json
from tests import support
from tests.models import fake_hub

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    """Its head differs from its embedding."""
    support.save_checkpoint(tmp_path / "base")
    config = tmp_path / "base" / "config.json"
    write_json(config, read_json(config) | {"tie_word_embeddings": True})
    return tmp_path / "base"


def test_a_stored_head_is_untied_only_if_it_differs(folder, monkeypatch):
    monkeypatch.setattr(checkpoint_io, "_ROWS_COMPARED_AT_ONCE", 10)
    file = folder / "model.safetensors"
    tensors = load_file(file)
    table, _ = tensors.pop(EMBED), tensors.pop(HEAD)
    last_row_differs = np.vstack([table[:-1], table[:1]])

    for tables in ({EMBED: table}, {HEAD: table}, {EMBED: table, HEAD: table}):
        save_file(tensors | tables, file)
        weights = support.saved_weights(folder)
        assert "head" not in weights and (weights["embed"] == table).all()
    save_file(tensors | {EMBED: table, HEAD: last_row_differs}, file)
    np.testing.assert_array_equal(support.saved_weights(folder)["head"], last_row_differs)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_keeps_the_head_and_its_export_says_that_it_is_untied(folder, tmp_path, rank):
    run = support.train(tmp_path / "run", {"model.lora_rank": rank}, model=str(folder), steps=0)
    out = grpox.export(run.workdir, tmp_path / "out")
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    support.assert_trees_close(*(load_file(f / "model.safetensors") for f in (out, folder)), 0)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_a_run_that_dropped_the_head_opens_as_it_was_and_resumes(
    folder, tmp_path, rank, monkeypatch
):
    def train():
        support.train(tmp_path / "run", {"model.lora_rank": rank}, model=str(folder), steps=0)

    def exported(name):
        return load_file(grpox.export(tmp_path / "run", tmp_path / name) / "model.safetensors")

    with monkeypatch.context() as released:
        released.setattr(checkpoint_io, "has_own_head", lambda _: False)
        train()
    assert HEAD not in exported("before")
    train()
    # An adapter goes on with its base's head. A step that holds all weights stays as it was saved.
    assert (HEAD in exported("after")) == bool(rank)


def test_a_hub_model_s_head_is_not_dropped_when_its_weights_arrive_late(
    folder, tmp_path, monkeypatch
):
    fake_hub.serve(folder, tmp_path / "cache", monkeypatch)
    config, mesh = ModelConfig(name=fake_hub.NAME), sharding.make_mesh((1, 1, 1))
    model = open_model(config)
    assert not model.source.has_weight_files()
    with pytest.raises(grpox.UserError, match="Run the same command again"):
        model.load(mesh)
    assert "head" in open_model(config).load(mesh)
