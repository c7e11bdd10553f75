"""Checks every arm of a sweep before any of them runs."""

import dataclasses
import itertools
import json
import os
import re
from typing import Any

from grpox.build.method import make_method
from grpox.config import resolve
from grpox.config.mixture import mixture_sources
from grpox.config.resolve import Tree
from grpox.config.schema import Config
from grpox.config.sweep import ArmSpec, SweepSpec
from grpox.core.errors import UserError, require, unknown
from grpox.core.method import Method
from grpox.data.sources import load_examples
from grpox.runs import resume


@dataclasses.dataclass(frozen=True)
class CheckedArm:
    """An arm whose settings make a valid config.

    Attributes:
        spec: the arm as the user gave it.
        config: its settings, with the defaults filled in.
        defining_settings: the flat settings that decide what it learns, as sweep.json holds them.
    """

    spec: ArmSpec
    config: Config
    defining_settings: Tree

    @property
    def name(self) -> str:
        return self.spec.name


def check_arm(arm: ArmSpec, sweep: SweepSpec) -> CheckedArm:
    """Checks the arm's settings, its method, and that it has prompts to be compared on."""
    try:
        config = resolve.resolve(arm.settings)
        method = make_method(config, lambda warning: None)  # Its runs show the warnings.
        _check_prompts(config, bool(arm.learning_rates), sweep.validation)
        _check_pass_at_k(config, sweep.criterion.metric or "")
    except UserError as error:
        raise UserError(f"Arm {arm.name!r}: {error}") from None
    return CheckedArm(arm, config, _defining_settings(config, method))


def _check_prompts(config: Config, searches_rates: bool, validation: Any) -> None:
    """An arm needs test prompts. A search for its learning rate needs other prompts too."""
    mixed = [source.data for source in mixture_sources(config).values()]
    sources = mixed or [config.data.source]
    test_sets = list(resolve.eval_sets(config.eval).values())
    lacks_test_data = any(test_set.data is None for test_set in test_sets)
    lacks_validation_data = searches_rates and validation is None
    if lacks_test_data or lacks_validation_data:
        is_generated = any(
            isinstance(source, str) and load_examples(source).has_held_out for source in sources
        )
        require(
            is_generated or not lacks_test_data,
            "Arms are compared on held-out prompts. Give eval.data in the base config.",
        )
        require(
            is_generated or not searches_rates,
            "The search for a learning rate needs prompts of its own. Add `validation`.",
        )
    if not searches_rates:
        return
    named = [source for source in sources if isinstance(source, str)] if mixed else sources
    for test_set, source in itertools.product(test_sets, named or [None]):
        require(
            not _are_same_prompts(test_set.data or source, test_set.split, validation or source),
            "The learning rate would be chosen on the test prompts. Give other `validation`.",
        )


def _check_pass_at_k(config: Config, metric: str) -> None:
    """A verdict on pass@k needs that k in every set that it covers."""
    match = re.fullmatch(r"(?:eval_(?P<set>.+)/)?pass@(?P<k>\d+)", metric)
    if not match:
        return
    sets, k = resolve.eval_sets(config.eval), int(match["k"])
    if match["set"] and match["set"] not in sets:
        raise unknown("evaluation set", match["set"], sets)
    for name in [match["set"]] if match["set"] else sets:
        require(
            k in (sets[name].k or (1, sets[name].samples)),
            f"The metric is {metric}, which the set {name!r} does not measure. Set eval.samples "
            f"to {k}, or to more with {k} among eval.k.",
        )


def _are_same_prompts(test: Any, test_split: str, validation: Any) -> bool:
    """Whether a split of the source `test` is the validation split of the source `validation`."""
    if not all(isinstance(source, str | os.PathLike) for source in (test, validation)):
        return bool(test == validation)
    test, validation = os.path.expanduser(test), os.path.expanduser(validation)
    is_same_split = test_split == "validation"
    if os.path.exists(test) and os.path.exists(validation):
        has_no_splits = os.path.isfile(test)
        return os.path.samefile(test, validation) and (has_no_splits or is_same_split)
    return test == validation and is_same_split


def _defining_settings(config: Config, method: Method) -> Tree:
    settings = resume.defining_settings(config, method)
    sources = {"data.source": config.data.source, "warm_start.data": config.warm_start.data}
    if mixed := mixture_sources(config):
        del sources["data.source"]
        sources |= {f"data.source.{name}.data": source.data for name, source in mixed.items()}
    for key, source in sources.items():
        if not isinstance(source, str | None):
            settings[key] = _fingerprint(source, config)
    return json.loads(json.dumps(settings))  # So that they compare equal to the stored ones.


def _fingerprint(rows: Any, config: Config) -> str:
    """The hash of rows that are given as Python objects, read as stored sweeps have read them."""
    examples = load_examples(
        rows,
        prompt_column=config.data.prompt_column,
        answer_column=config.data.answer_column,
        prompt_required=False,
        template=config.prompt.template,
    )
    return examples.as_released().fingerprint
