"""The experiment scripts: what they may import, their shared helper, and the benchmark's model."""

import ast
import importlib
import json
import re

import numpy as np
import pytest

import grpox
import grpox.families
from experiments import study
from tests import requirements
from tests.requirements import ROOT

SCRIPTS = sorted(
    path.relative_to(ROOT).as_posix()
    for folder in ("experiments", "configs")
    for path in (ROOT / folder).rglob("*.py")
)
# The files, and one folder, that may import private names.
EXCEPTIONS = {
    "study.py": "the reports' statistics, and the built-in tasks and parts, for all other scripts",
    "arpo/run.py": "reads the pages' texts from the built-in environment",
    "benchmark/baseline.py": "runs the self-test's own workload in PyTorch",
    "faults/kills.py": "watches the loop, to tell which phase a kill hits",
    "lean/speed.py": "times a second batch on verifiers that have already started",
    "learning/gsm8k.py": "compares the decoder's logits with Transformers'",
    "probes/entropy.py": "is built on the built-in probes' bench",
    "scorers/": "fits the scorers' heads with their losses on stored states",
    "theory/run.py": "checks HA-DW's equation in float64",
    "toolrl/": "runs the built-in task's tools",
}


def public_kernels():
    """The names in the table of kernels in docs/api.md, and their modules."""
    table = (ROOT / "docs/api.md").read_text().partition("| `grpox.kernels.` |")[2]
    names = set()
    for line in table.partition("\n\n")[0].splitlines()[2:]:
        module, *functions = re.findall(r"`(\w+)`", line)
        names |= {f"grpox.kernels.{module}", *(f"grpox.kernels.{module}.{f}" for f in functions)}
    return names


PUBLIC = {f"grpox.{name}" for name in (*grpox.__all__, "__file__")} | public_kernels()
PUBLIC |= {"grpox.families", *(f"grpox.families.{name}" for name in grpox.families.__all__)}


def names_used(source):
    """The dotted names that a script imports, and the attributes that it reads from them."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported[alias.asname or alias.name] = prefix + alias.name
                names.add(prefix + alias.name)
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = imported.get(node.value.id, "")
            if owner == "grpox" or re.fullmatch(r"grpox\.kernels\.\w+", owner):
                names.add(f"{owner}.{node.attr}")
    return names


def private_names(source):
    return {name for name in names_used(source) if name.startswith("grpox.")} - PUBLIC


def exception_for(script):
    return next((path for path in EXCEPTIONS if script.startswith(f"experiments/{path}")), None)


def text_of(script):
    return (ROOT / script).read_text("utf-8")


def test_private_names_are_told_from_public_ones():
    source = (
        "import grpox, grpox.runs\n"
        "from grpox.kernels import kl\n"
        "from grpox.kernels.advantages import advantages\n"
        "def late():\n"
        "    from grpox.core.batch import Batch\n"
        "    return grpox.train, grpox.api.train, kl.k3, kl.ESTIMATORS\n"
    )
    assert private_names(source) == {
        "grpox.runs",
        "grpox.core.batch.Batch",
        "grpox.api",
        "grpox.kernels.kl.ESTIMATORS",
    }


def test_scripts_use_only_public_names_but_for_the_listed_exceptions():
    private = {script: private_names(text_of(script)) for script in SCRIPTS}
    users = [script for script in SCRIPTS if private[script]]
    assert {script: private[script] for script in users if not exception_for(script)} == {}
    assert set(map(exception_for, users)) == EXCEPTIONS.keys()


def test_scripts_import_only_the_helper_and_their_own_folder():
    for script in SCRIPTS:
        allowed = ("experiments.study.", script.rpartition("/")[0].replace("/", ".") + ".")
        for name in names_used(text_of(script)):
            if name.startswith(("experiments.", "tests.")):
                assert f"{name}.".startswith(allowed), f"{script} imports {name}"


def test_the_private_names_of_the_exceptions_exist():
    for script in filter(exception_for, SCRIPTS):
        for name in private_names(text_of(script)):
            module, _, attribute = name.rpartition(".")
            if not hasattr(importlib.import_module(module), attribute):
                importlib.import_module(name)


def test_the_docs_name_scripts_that_exist():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
    modules = re.findall(r"python -m (experiments[\w.]+)", pages)
    named = {f"{module.replace('.', '/')}.py" for module in modules}
    by_path = set(re.findall(r"python3? (experiments/[\w/]+\.py)", pages))
    assert named and named | by_path <= set(SCRIPTS)
    # Only a module that is run from the root can import the helper.
    assert not [script for script in by_path if "from experiments" in text_of(script)]


def test_later_settings_win_key_by_key():
    reward = {"function": "length", "weight": 2}
    first = {"model": "a", "batch": {"prompts": 2, "group_size": 4}, "model.name": "b"}
    second = {"batch.prompts": 3, "model": "c", "reward": reward, "eval": {"sets": {"test": {}}}}
    assert list(study.merged(first, second).items()) == [
        ("batch.group_size", 4),
        ("model.name", "b"),
        ("batch.prompts", 3),
        ("model", "c"),
        ("reward", reward),
        ("eval.sets.test", {}),
    ]


def write_run(folder, last_step, accuracy, token_budget=None):
    """A run of 3 steps, each of 10 tokens, that has come as far as `last_step`."""
    steps = [{"step": step, "num_tokens": 10 * step} for step in range(1, last_step + 1)]
    study.write_rows(folder / "metrics.jsonl", steps)
    study.write_rows(
        folder / "eval_metrics.jsonl", [{"step": last_step, "eval_accuracy": accuracy}]
    )
    config = {"steps": 3, "token_budget": token_budget}
    (folder / "config.json").write_text(json.dumps({"config": config}))


def test_a_search_counts_finished_trials_and_prefers_the_lower_rate_in_a_tie(tmp_path):
    trials = tmp_path / "search" / "grpo%20G=16"
    write_run(trials / "rate_0.001", last_step=3, accuracy=0.5)
    write_run(trials / "rate_3e-05", last_step=2, accuracy=0.5, token_budget=15)
    write_run(trials / "rate_0.01", last_step=2, accuracy=0.9)
    write_run(trials / "rate_0.1", last_step=2, accuracy=0.9, token_budget=25)
    (trials / "rate_0.01.failed").write_text("It failed.")
    folder = study.SweepFolder(tmp_path)
    assert folder.search("grpo G=16") == {3e-5: 0.5, 1e-3: 0.5}
    assert folder.best_rate("grpo G=16") == 3e-5


def test_updating_a_part_rounds_it_and_keeps_the_others(tmp_path):
    file = tmp_path / "results.json"
    study.update(file, "first", {"rows": [{"score": np.float32(1 / 3)}], "none": []})
    results = study.update(file, "second", (2 / 3, 7))
    assert results == {"first": {"rows": [{"score": 0.3333}], "none": []}, "second": [0.6667, 7]}


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/benchmark")
    return importlib.import_module("workload").WORKLOADS


def test_the_long_tails_prompts_span_their_range(workloads):
    lengths = workloads["long_tail"].prompt_lengths
    assert (len(lengths), min(lengths), max(lengths)) == (32, 20, 600)
    assert sum(length < 110 for length in lengths) == sum(length > 110 for length in lengths) == 16


def test_the_arithmetic_of_a_pass_counts_every_weight_and_every_attended_pair(workloads):
    # A prompt of 2 tokens and 2 completions of 3: 8 tokens, which attend to 1 + 2 + 2 (3 + 4 + 5).
    weights = 4 * 128 * 128 + 3 * 128 * 256
    expected = 2 * (2 * weights * 8 + 4 * 128 * 27) + 2 * 99 * 128 * 6
    assert workloads["narrow"].llama.forward_flop(prompt=2, completions=2, length=3) == expected


@pytest.mark.slow
def test_the_long_tails_lengths_are_built_into_its_weights(workloads, tmp_path):
    torch = requirements.module("torch")
    import transformers

    llama = workloads["long_tail"].llama
    llama.write(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(*llama.prompts((20,)))
    assert len(prompt) == 20
    laws = zip(llama.alphabets()[:3], (0.55, 0.35, 0.10), (100, 350, 1400), strict=True)
    for alphabet, share, mean in laws:
        chances = model(torch.tensor([[*prompt, *alphabet[:50]]])).logits[0].softmax(-1).numpy()
        first, later = chances[19], chances[20:]
        assert first[alphabet].sum() == pytest.approx(share, rel=0.01)
        np.testing.assert_allclose(1 + 1 / later[:, 0], mean, rtol=0.1)
        np.testing.assert_allclose(later[:, 0] + later[:, alphabet].sum(-1), 1, rtol=1e-5)
