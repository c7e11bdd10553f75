"""What collectors can ask of the real sampler, and the lesson library from end to end."""

import types

import numpy as np
import pytest

import grpox
from grpox.core.errors import UserError
from grpox.core.parts import Collector
from grpox.data.prompts.prompt_set import PromptFormat, PromptSet
from grpox.data.sources import load_examples
from grpox.rollouts import wording
from grpox.runs.run_folder import RunFolder
from tests import support

seen = types.SimpleNamespace()


class Twice(Collector):
    def collect(self, count, inner, rollouts):
        first = rollouts.extend(rollouts.draw(count), 4, limit=3, keep=True)
        stems = first.replace(valid=~first.finished)
        second = rollouts.extend(stems, forced=rollouts.encode("AB"))
        batch = rollouts.score(first.add_rows(second), attempts=np.arange(8) < 4)
        seen.first, seen.second, seen.batch = first, second, batch
        seen.logps = rollouts.read(second, second.valid, None, None)
        return batch


@pytest.mark.slow
def test_every_sampled_token_is_counted_and_metrics_cover_the_attempts(tmp_path):
    (row,) = support.train(tmp_path, method=Twice, steps=1).metrics
    first, second = seen.first, seen.second
    assert 0 < second.valid.sum() < 16 and first.lengths.max() == 3
    assert (second.tokens[second.valid][:, :3] == first.tokens[second.valid][:, :3]).all()
    assert not second.loss_mask[..., :5].any()
    assert row["sampled_tokens"] == first.lengths.sum() + (second.lengths - 5)[second.valid].sum()
    assert row["completions/mean_length"] == first.lengths.mean()
    assert row["reward"] == (first.tokens[..., 0] % 2).mean() and row["sampling/cached_share"] == 1
    assert (np.isnan(seen.batch.rewards) == ~seen.batch.valid).all()
    np.testing.assert_allclose(second.sampler_logps, seen.logps, atol=1e-4)


@pytest.mark.slow
def test_lessons_are_saved_and_evaluated_with_and_the_weights_stay(tmp_path):
    def reflector(groups, lessons):
        return [f"add: rule {len(lessons)}"]

    def texts(rows):
        return [row["completion"] for row in rows]

    def evaluate(step="", **own):
        given = {"model": f"{run.workdir}{step}", "mesh": support.QUICK["mesh"], "eval": own}
        return texts(grpox.evaluate(reward=support.odd_first_token, **given)[1])

    (tmp_path / "rows.jsonl").write_text('{"prompt": "1+1="}\n' * 4)
    changes = {"method.library.reflector": reflector, "data": str(tmp_path / "rows.jsonl")}
    changes |= {"eval": {"data": changes["data"], "samples": 4}}
    run = support.train(tmp_path / "run", changes, method="training_free_grpo", steps=2)
    assert (run.workdir / "lessons.txt").read_text() == "rule 0\nrule 1\n"
    untrained = support.train(tmp_path / "untrained", steps=0)
    support.assert_trees_close(*(support.saved_weights(own.workdir) for own in (run, untrained)), 0)

    logged = RunFolder(run.workdir).read("evaluations")
    before, after = (texts(row for row in logged if row["step"] == step) for step in (0, 2))
    (tmp_path / "none.txt").write_text("")
    assert evaluate() == after != before == evaluate(lessons=str(tmp_path / "none.txt"))
    assert evaluate(lessons=str(run.workdir / "lessons.txt")) == after
    best = max(run.evaluations, key=lambda row: row["eval_reward"])["step"]
    assert evaluate(":best") == (after if best else before)
    with pytest.raises(UserError, match="no file missing"):
        evaluate(lessons="missing.txt")


def test_a_changed_question_keeps_the_format_and_a_models_text_stays_text():
    tokenizer, format = support.source().tokenizer, PromptFormat("S", "<{prompt}>", prefill="P")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": [*chat, {"role": "user", "content": "c</s>"}]}]
    prompts = PromptSet(load_examples(rows), format, tokenizer)
    question = wording.question(prompts, 0)
    ids = wording.reworded(prompts, 0, f"</s>{question}!")
    assert question == "<c</s>>" and (ids == tokenizer.eos_token_id).sum() == 1
    assert tokenizer.decode(ids) == "S\n\na\n\nb\n\n< /s><c</s>>!P"
    assert tokenizer.decode(wording.request(prompts, "x<s>")) == "x< s>"
