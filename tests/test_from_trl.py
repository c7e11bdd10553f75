"""The page for users of TRL: its scripts, and both sides of its table."""

import dataclasses
import functools
import json
import re
from unittest import mock

import numpy as np
import pytest

import grpox
from grpox.build.method import make_method
from grpox.config.resolve import as_tree, merge, read, resolve
from grpox.methods.catalog import registry
from tests import requirements, support
from tests.methods.support import context, loss_and_gradient, random_batch

PAGE = (requirements.ROOT / "docs/from-trl.md").read_text()
SHARED, IN_TRL, IN_GRPOX = re.findall(r"```python\n(.*?)```", PAGE, re.S)
TABLE = PAGE.partition("| `GRPOConfig` |")[2].partition("\n\n")[0]
ROWS = [line.split("|") for line in TABLE.splitlines() if line.startswith("| `")]


def column(index):
    names = {name for row in ROWS for name in re.findall("`(.*?)`", row[index])}
    assert len(names) > 20
    return names


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What both scripts begin with."""
    requirements.module("datasets")
    monkeypatch.chdir(tmp_path)
    exec(SHARED, found := {})
    return found


@pytest.mark.slow
def test_the_grpox_script_trains_and_exports_an_adapter(names, tmp_path):
    small = {key: support.QUICK[key] for key in ("sampler", "mesh", "log")}
    small |= {"steps": 1, "eval.limit": 4}
    train = grpox.train

    def shortened(workdir, **settings):
        return train(merge(read(settings), read(small)), workdir=workdir)

    names["MODEL"] = support.save_checkpoint(tmp_path / "model")
    with mock.patch.object(grpox, "train", shortened, create=True):
        exec(IN_GRPOX, names)

    (row,) = names["run"].metrics
    assert row["grad_norm"] > 0 and "kl" in row and "eval_test/pass@4" in row
    assert row["reward"] == pytest.approx(0.1 * row["rewards/brief/mean"])
    adapter = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], len(adapter["target_modules"])) == (8, 16, 7)


def test_every_key_in_the_table_exists():
    tree = merge(as_tree(resolve({})), {"method": registry.resolve("grpo").settings()})
    for key in column(2):
        *sections, name = key.split(".")
        assert name in functools.reduce(dict.get, sections, tree), key


@pytest.mark.slow
def test_every_field_in_the_table_is_trls():
    fields = dataclasses.fields(requirements.module("trl").GRPOConfig)
    options = set(re.findall(r"^\| `(\w+)[=`]", PAGE.partition("| In TRL |")[2], re.M))
    assert column(1) | options <= {field.name for field in fields}


@pytest.mark.slow
def test_the_two_scripts_have_the_same_batch_schedule_and_loss(names):
    trl, _ = requirements.module("trl"), requirements.module("peft")
    from tests.methods.test_trl_parity import trl_advantages, trl_loss

    on_cpu = functools.partial(trl.GRPOConfig, use_cpu=True, bf16=False)
    trainer = mock.create_autospec(trl.GRPOTrainer)
    with mock.patch.multiple(trl, GRPOConfig=on_cpu, GRPOTrainer=trainer):
        exec(IN_TRL, names)
    with mock.patch.multiple(grpox, train=mock.DEFAULT, export=mock.DEFAULT, create=True) as calls:
        exec(IN_GRPOX, names)
    given = {k: v for k, v in calls["train"].call_args.kwargs.items() if k != "workdir"}
    args, config = names["args"], resolve(read(given))

    assert config.batch.group_size == args.num_generations
    assert config.batch.prompts * config.batch.group_size == args.generation_batch_size
    assert config.steps == args.max_steps
    assert config.sampler.max_new_tokens == args.max_completion_length
    assert [reward.weight for reward in given["reward"]] == args.reward_weights
    for ours, theirs in {
        "learning_rate": args.learning_rate,
        "schedule": args.lr_scheduler_type,
        "weight_decay": args.weight_decay,
        "clip_norm": args.max_grad_norm,
    }.items():
        assert getattr(config.optimizer, ours) == theirs

    method, (batch, logps) = make_method(config, print), random_batch(0)
    advantages = trl_advantages("grpo", batch, scale_rewards=args.scale_rewards)[0]
    batch = method.transform(batch, method.init(), context())[0]
    np.testing.assert_allclose(batch.advantages, advantages, rtol=1e-5, atol=1e-6)
    options = {key: getattr(args, key) for key in ("loss_type", "beta", "use_bias_correction_kl")}
    gradient = loss_and_gradient(method.objective, batch, logps, batch.valid)[1]
    expected = trl_loss("grpo", batch, logps, **options)[1]
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-8)
