"""`grpox methods` and `grpox explain`."""

import dataclasses
import inspect
import json
import math
import textwrap
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from grpox.core.batch import Batch
from grpox.core.errors import UserError, require
from grpox.core.method import Method
from grpox.core.parts import Context, Need, Part, Transform
from grpox.methods.catalog.compose import changed_stages
from grpox.methods.catalog.record import LEVELS, RECORDS, SOURCES
from grpox.methods.catalog.registry import RECIPES, differences, is_built_in, recipes, resolve
from grpox.methods.shared.recipe import Recipe


def list_methods(as_json: bool) -> None:
    """Prints every built-in base and plug-in."""
    if as_json:
        print(json.dumps([_recipe_record(recipe) for recipe in RECIPES.values()], indent=2))
        return
    width = max(map(len, RECIPES)) + 2
    for title, is_base in (("Bases (at most one; grpo if none)", True), ("Plug-ins", False)):
        print(f"{title}:")
        for recipe in RECIPES.values():
            if recipe.base == is_base:
                print(_wrap(RECORDS[recipe.name].summary, f"  {recipe.name:<{width}}"))
        print()
    print("Join them with +, as in --method dapo+ha_dw. `grpox explain NAME` shows the details.")


def explain(spec: str, settings: dict[str, Any], rewards: str | None, as_json: bool) -> None:
    """Prints a method's sources, parts and differences from GRPO.

    Args:
        spec: as for `--method`.
        settings: `{PART: {SETTING: value}}`.
        rewards: one group's rewards, such as "1,0,0,0", to run the transforms on.
        as_json: print one JSON object in place of text.
    """
    method = resolve(spec, settings)
    record: dict[str, Any] = {
        "name": method.name,
        "sources": [_recipe_record(recipe) for recipe in recipes(spec) if is_built_in(recipe)],
        "parts": [_part_record(part) for part in method.parts],
        "needs": sorted(need.value for need in method.needs()),
        "added_rewards": list(method.rewards),
        "differences": differences(method, resolve("grpo")),
    }
    if rewards is not None:
        record |= _try_on(method, _parse_rewards(rewards))
    print(json.dumps(record, indent=2, default=repr) if as_json else "\n".join(_lines(record)))


def _recipe_record(recipe: Recipe) -> dict[str, Any]:
    record = RECORDS[recipe.name]
    return {
        "name": recipe.name,
        "kind": "base" if recipe.base else "plug-in",
        "summary": record.summary,
        "paper": record.paper,
        "dimensions": list(record.dimensions),
        "techniques": list(record.techniques),
        "stages": [stage.name.lower() for stage in changed_stages(recipe)],
        "evidence": record.evidence,
        "ours": list(record.ours),
        "published": dataclasses.asdict(record.published),
        "finding": dataclasses.asdict(record.finding),
        "failures": [dataclasses.asdict(failure) for failure in record.failures],
    }


def _part_record(part: Part) -> dict[str, Any]:
    return {
        "name": part.name,
        "stage": part.stage.name.lower(),
        "active": bool(part.active()),
        "summary": inspect.cleandoc(type(part).__doc__ or "").partition("\n")[0],
        "settings": dict(vars(part)),
    }


def _parse_rewards(text: str) -> list[float]:
    items = [item.strip().lower() for item in text.strip("[] ").split(",")]
    problem = (
        f"--rewards is {text!r}, but must be finite numbers with commas between, such as 1,0,0,0. "
        "Write none for an unscored completion."
    )
    try:
        rewards = [math.nan if item in ("none", "null") else float(item) for item in items]
    except ValueError:
        raise UserError(problem) from None
    require(not any(abs(x) > float(np.finfo(np.float32).max) for x in rewards), problem)
    return rewards


def _try_on(method: Method, rewards: list[float]) -> dict[str, Any]:
    """The advantages and metrics that the method's transforms give for one group."""
    batch = Batch.from_rewards(rewards)
    available = set()
    if len(rewards) > 1:
        available.add(Need.GROUP)
    if not np.isnan(batch.pass_rate):
        available.add(Need.CORRECTNESS)
    for part in method.active(Transform):
        missing = part.needs() - available
        hint = " Rewards of only 0 and 1 tell that." if Need.CORRECTNESS in missing else ""
        require(
            not missing,
            f"{method.name} cannot run on these rewards alone: its part {part.name} needs "
            f"{' and '.join(sorted(need.value for need in missing))}.{hint} Leave --rewards out "
            "to see its parts and their settings.",
        )
    context = Context(step=1, progress=0.0, key=jax.random.key(0))
    batch, _, metrics = method.transform(batch, method.init(), context)
    return {
        "rewards": [None if math.isnan(reward) else reward for reward in rewards],
        "advantages": np.asarray(batch.token_advantages)[0, :, 0].tolist(),
        "metrics": {name: float(value) for name, value in metrics.items()},
    }


def _lines(record: dict[str, Any]) -> Iterable[str]:
    """The text form of what `explain` prints as JSON."""
    yield record["name"]
    for source in record["sources"]:
        yield "\n" + _wrap(f"{source['summary']}.", f"{source['name']} ({source['kind']}): ")
        yield from (_wrap(text, f"  {label + ':':<11}") for label, text in _facts(source) if text)
    yield "\nParts, in running order (change a setting with --config.method.PART.SETTING=VALUE):"
    for part in record["parts"]:
        state = "" if part["active"] else ", off"
        yield f"  {part['name']} ({part['stage']} stage{state})"
        if part["summary"]:
            yield _wrap(part["summary"], "    ")
        for name, value in part["settings"].items():
            yield f"      method.{part['name']}.{name} = {value}"
    yield f"\nNeeds: {'; '.join(record['needs']) or 'only rewards'}"
    yield "\nAgainst grpo:"
    yield from (_wrap(line, "  - ") for line in record["differences"] or ["no difference"])
    if "advantages" in record:
        yield "\nOne group, from a fresh state:"
        if record["added_rewards"]:
            yield f"  ({' and '.join(record['added_rewards'])} are taken as equal for all rows)"
        yield f"  {'reward':>10} {'advantage':>10}"
        for reward, advantage in zip(record["rewards"], record["advantages"], strict=True):
            reward_text = "none" if reward is None else f"{reward:g}"
            yield f"  {reward_text:>10} {advantage:>10.4f}"


def _facts(source: dict[str, Any]) -> Iterable[tuple[str, str]]:
    """A recipe's record, as labels and texts."""
    yield "Paper", source["paper"]
    yield "Addresses", ", ".join(source["dimensions"][:1])
    yield "Secondary", ", ".join(source["dimensions"][1:])
    yield "Technique", ", ".join(source["techniques"])
    yield "Based on", source["evidence"]
    yield from (("Our choice", choice) for choice in source["ours"])
    published, finding = source["published"], source["finding"]
    yield "Level", f"{published['level']}. {LEVELS[published['level']]}."
    yield "Published", f"{published['result']} (From {SOURCES[published['source']]}.)"
    yield "Others", published["others"]
    yield "Our runs", f"{finding['verdict']}. {finding['text']} (docs/{finding['page']})"
    for failure in source["failures"]:
        page = f" (docs/{failure['page']})" if failure["page"] else ""
        yield "Can fail", f"{failure['basis']}. {failure['text']}{page}"


def _wrap(text: str, label: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False
    )
