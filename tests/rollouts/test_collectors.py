"""Every built-in collector in the real rollout context, on a scripted engine."""

import inspect
import itertools

import numpy as np

from grpox.core.parts import Collector
from grpox.core.rollouts import POOL, PREAMBLE
from grpox.methods.catalog.registry import RECIPES
from tests.rollouts.scripted import FIRST_TURN, answers, decode, rows

TESTED = set()


def collector(name):
    """Marks the test of the collector with this name."""

    def mark(test):
        assert "run" in inspect.signature(test).parameters  # So it covers episodes too.
        TESTED.add(name)
        return test

    return mark


def test_every_collector_in_the_registry_has_a_test_here():
    parts = [part for recipe in RECIPES.values() for part in recipe.parts]
    assert {part.name for part in parts if isinstance(part, Collector)} == TESTED


def trained(batch, group, row):
    """The text of a row's trained tokens."""
    return decode(batch.tokens[group, row][batch.loss_mask[group, row]])


def test_without_a_collector_a_step_is_one_round_of_fresh_groups(run):
    step = run.step("grpo", "ay b c d")
    assert answers(step.batch) == [["ay", "b"], ["c", "d"]]
    assert step.batch.rewards.tolist() == [[1, 0], [0, 0]] and step.batch.pass_rate == 0.25
    assert trained(step.batch, 0, 0) == ("go$ay$" if run.episodes else "ay$")
    assert [decode(prompt) for prompt in step.prompts] == [f"q{i}" for i in step.batch.prompt_index]
    assert step.metrics["sampled_tokens"] == 9 + 4 * len("go$") * run.episodes
    assert (step.cursor, step.metrics["sampling/rounds"]) == (2, 1)


@collector("dynamic_sampling")
def test_dynamic_sampling_draws_prompts_until_enough_groups_are_mixed(run):
    step = run.step("dapo", "ay by cy d  e fy g h")
    assert answers(step.batch) == [["cy", "d"], ["e", "fy"]]
    assert (step.cursor, step.metrics["reward"], step.metrics["sampling/rounds"]) == (4, 0.5, 2)
    assert [step.record(group, 0)["place"] for group in (0, 1)] == [2, 0]


@collector("curriculum")
def test_a_curriculum_passes_over_solved_and_hopeless_prompts(run):
    def script(prompt, written):  # q0 and q1 are always solved, q2 never, and the rest every other.
        return next(alternating) if prompt > "q2" else "y" if prompt < "q2" else "n"

    alternating, settings = itertools.cycle("yn"), {"curriculum": {"hard_chance": 0}}
    first = run.step("curriculum", script, settings, prompts=6)
    assert first.memory["curriculum"] == {"0": 1, "1": 1, "2": 0, "3": 0.5, "4": 0.5, "5": 0.5}
    assert first.metrics["curriculum/retired_share"] == 2 / 6
    second = run.step("curriculum", script, settings, prompts=6)
    assert sorted(second.batch.prompt_index) == [3, 3, 4, 4, 5, 5]
    assert second.metrics["sampling/prompts"] == 6 and not run.warnings


@collector("gdepo_sampling")
def test_gdepo_samples_an_unsolved_prompt_again(run):
    step = run.step("gdepo", "a b cy d  e fy")
    assert answers(step.batch) == [["e", "fy"], ["cy", "d"]]
    assert run.engine.prompts(-1) == run.engine.prompts(0)[:2]
    assert step.batch.extras["rounds"].tolist() == [2, 1]
    assert (step.cursor, step.batch.pass_rate) == (2, 0.25)


@collector("cppo")
def test_cppo_draws_more_prompts_to_make_up_for_those_it_prunes(run):
    step = run.step("cppo", "a b c d e f g h", {"cppo": {"rate": 0.5}})
    assert answers(step.batch) == [["a", "b"], ["c", "d"], ["e", "f"], ["g", "h"]]


@collector("drpo")
def test_drpo_weighs_a_domain_by_the_inverse_of_its_mean_reward(run):
    step = run.step("drpo", "y y y n", {"drpo": {"clusters": False}})
    easy, hard = step.batch.extras["domain_weights"]
    np.testing.assert_allclose(hard / easy, 2, rtol=1e-3)
    assert ["fewer than 10 prompts" in warning for warning in run.warnings] == [True]


@collector("lead_reward")
def test_grpo_lead_finds_no_loop_where_no_verifier_has_looked_for_an_answer(run):
    step = run.step("grpo_lead", "y n n n")
    assert step.batch.extras["loops"].tolist() == [[False, False]] * 2
    assert step.metrics["lead_reward/looping_share"] == 0


@collector("nthr")
def test_nthr_reads_the_model_on_mixed_groups_alone(run):
    influence = run.step("nthr", "y y y n").batch.extras["influence"]
    assert (influence[0] == 0).all() and (influence[1] == -2).all()


@collector("seed_grpo")
def test_seed_grpo_clusters_equal_answers(run):
    step = run.step("seed_grpo", "a a a b", {"seed_grpo": {"extractor": lambda text: text}})
    assert step.batch.extras["clusters"].tolist() == [[0, 0], [0, 1]]


@collector("task_selection")
def test_task_selection_keeps_the_solved_prompts_and_leaves_its_probes_out_of_the_metrics(run):
    def solves_two(prompt, written):
        return "y" if prompt in ("q1", "q4") else "n"

    step = run.step("arpo", solves_two, {"task_selection": {"attempts": 2}})
    assert step.memory[POOL] == sorted(step.batch.prompt_index) == [1, 4]
    assert (step.metrics["reward"], step.metrics["sampling/completions"]) == (1, 12 + 4)


@collector("replay")
def test_replay_puts_an_earlier_success_into_a_failed_group(run):
    run.memory = {POOL: [3]}
    run.step("arpo", "a by", prompts=1)
    step = run.step("arpo", "c d", prompts=1)
    assert answers(step.batch) == [["by", "d"]] and step.metrics["reward"] == 0
    assert (step.batch.sampler_logps[0, 0][step.batch.loss_mask[0, 0]] == -2).all()
    assert set(step.versions[0, 0]) == {-1} and set(step.versions[0, 1]) == {-1, 1}
    assert "place" not in step.record(0, 0) and step.record(0, 1)["place"] == 1
    assert step.record(0, 0)["scores"] == {"ends_with_y": 1}


@collector("selective_rehearsal")
def test_selective_rehearsal_adds_a_right_answer_that_is_trained_on_but_not_valid(run):
    settings = {"selective_rehearsal": {"rows": 1}}
    run.step("selective_rehearsal", lambda prompt, _: "oy" if prompt == "q4" else "n", settings)
    batch = run.step("selective_rehearsal", "a b c d", settings).batch
    assert batch.prompt_index[2] == 4 and trained(batch, 2, 0).endswith("oy$")
    assert batch.valid.tolist() == [[True, True], [True, True], [False, False]]


@collector("early_exits")
def test_s_grpo_forces_exits_from_one_response(run):
    settings = {"early_exits": {"close": ">", "exit_text": ">!"}}
    step = run.step("s_grpo", "abc>y n n", settings, prompts=1, group_size=3)
    ((*exits, response),) = rows(step.batch)
    assert response.endswith("abc>y$") and step.batch.correct.tolist() == [[0, 0, 1]]
    for row in exits:
        thought, exit_text, answer = row.partition(">!")
        assert exit_text and response.startswith(thought) and answer.endswith("n$")
    assert step.metrics["reward"] == 1 and run.engine.rounds[0][0].keep_cache


@collector("brpo")
def test_brpo_summarises_each_thought_at_each_budget(run):
    start = len(FIRST_TURN) if run.episodes else 0
    brpo = {"budgets": (start + 2, start + 4), "summaries": 1, "close": ">", "exit_text": ">!"}
    step = run.step("brpo", "abcdefgh ijklmnop  n y n n", {"brpo": brpo}, prompts=1)
    assert answers(step.batch)[0][2:] == ["ab>!n", "abcd>!y", "ij>!n", "ijkl>!n"]
    assert step.batch.rewards[0, 2:].tolist() == [0, 1, 0, 0] and step.metrics["reward"] == 0.5
    assert trained(step.batch, 0, 3) == "y$"


@collector("spo")
def test_spo_credits_the_segment_after_which_completions_are_right(run):
    response = ["aby"]

    def right_after_a(prompt, written):
        return response.pop() if response else "y" if "a" in written else "n"

    settings = {"spo": {"interval": 2, "samples": 2}}
    batch = run.step("spo", right_after_a, settings, prompts=1, group_size=1).batch
    assert answers(batch) == [["aby"]]
    advantages = batch.extras["segment_advantages"][batch.loss_mask].tolist()
    # The segments are go, $a, by and $ in an episode, and otherwise ab and y$.
    assert advantages == ([0, 0, 1, 1, 0, 0, 0] if run.episodes else [1, 1, 0, 0])


def grow_tree(run, queue):
    """Two branches of one letter each. Both leaves of `a` are right, and one of `b`."""
    tree = {"branches": (2, 2), "segment": len("go$a") if run.episodes else 1}
    settings = {"spo_tree": tree, "segment_queue": queue}
    return run.step("spo_tree", "a b  y y y n", settings, prompts=1)


@collector("spo_tree")
def test_spo_tree_values_a_node_by_its_children(run):
    batch = grow_tree(run, {"enabled": False}).batch
    assert answers(batch) == [["a", "b", "ay", "ay", "by", "bn"]]
    assert batch.extras["segment_advantages"].tolist() == [[0.25, -0.25, 0, 0, 0.5, -0.5]]
    assert [trained(batch, 0, row) for row in range(2, 6)] == ["", "", "y$", "n$"]


@collector("segment_queue")
def test_the_segment_queue_holds_nodes_over_for_the_next_step(run):
    first, second = (grow_tree(run, {"rows": 2, "steps": 2}).batch for _ in range(2))
    assert sorted(answers(first)[0] + answers(second)[0]) == ["a", "b", "bn", "by"]
    assert second.extras["waited"].tolist() == [True, False]
    assert second.prompt_index[0] == first.prompt_index[0]


@collector("critique")
def test_critique_grpo_replaces_a_wrong_answer_with_a_refinement(run):
    settings = {"critique": {"template": "{question}|{answer}|{critique}"}}
    step = run.step("critique_grpo", "a b  bad worse  cy d", settings, prompts=1)
    question = f"q{step.batch.prompt_index[0]}"
    assert run.engine.prompts(-1) == [f"{question}|a|bad", f"{question}|b|worse"]
    assert answers(step.batch) == [["a", "cy"]] and step.metrics["reward"] == 0
    assert decode(step.prompts[0]) == question


@collector("library")
def test_training_free_grpo_puts_its_lessons_before_the_next_questions(run):
    def reflector(groups, lessons):
        return [f"add: say {attempt.text}" for attempt in groups[0] if attempt.reward]

    settings = {"library": {"reflector": reflector}}
    assert run.step("training_free_grpo", "a by c d", settings).memory[PREAMBLE] == ["say by"]
    batch = run.step("training_free_grpo", "a b c d", settings).batch
    assert run.engine.prompts(-1)[::2] == [f"say by\n\nq{index}" for index in batch.prompt_index]
