"""The rules that make one method of a base and its plug-ins. They name no method."""

from collections.abc import Sequence

from grpox.core.errors import UserError, require
from grpox.core.method import Method
from grpox.core.parts import Collector, Part, Stage, Transform
from grpox.methods.grpo import GRPO_PARTS
from grpox.methods.shared.recipe import Recipe

Slot = Stage | str


def slot(part: Part) -> Slot:
    """The place that only one part of a method can hold: an exclusive stage, or else a name."""
    return part.stage if part.stage.exclusive else part.name


def changed_parts(recipe: Recipe) -> tuple[Part, ...]:
    """Those of a recipe's parts that GRPO lacks, or has with other settings."""
    return tuple(part for part in (*recipe.parts, *recipe.fallbacks) if part not in GRPO_PARTS)


def changed_stages(recipe: Recipe) -> tuple[Stage, ...]:
    """The stages in which a recipe differs from GRPO, in running order."""
    stages = set()
    for part in changed_parts(recipe):
        stages.add(part.stage)
        if isinstance(part, Collector):  # A part can be a collector and act at a later stage too.
            stages.add(Stage.COLLECT)
    return tuple(sorted(stages))


def compose(recipes: Sequence[Recipe]) -> Method:
    """The method that these recipes make together, whatever their order."""
    recipes = sorted(recipes, key=lambda recipe: (not recipe.base, recipe.name))
    bases = [recipe.name for recipe in recipes if recipe.base]
    require(
        len(bases) <= 1,
        f"{' and '.join(bases)} are each a base, and a method has only one. Choose one and change "
        "its settings; `grpox explain` shows which settings set the other apart.",
    )
    claims: dict[Slot, tuple[Recipe, Part]] = {}
    for recipe in recipes:
        for part in recipe.parts:
            if slot(part) in claims:
                owner, replaced = claims[slot(part)]
                _check_replacement(owner, replaced, recipe, part)
            claims[slot(part)] = recipe, part
    for recipe in recipes:
        for part in recipe.fallbacks:
            claims.setdefault(slot(part), (recipe, part))
    parts = [part for _, part in claims.values()]
    parts += [part for part in GRPO_PARTS if slot(part) not in claims]
    names = [part.name for part in parts]
    for name in names:
        require(
            names.count(name) == 1,
            f"Two parts are named {name!r}, so their settings cannot be told apart. Give yours "
            "another `name`.",
        )
    rewards = dict.fromkeys(reward for recipe in recipes for reward in recipe.rewards)
    return Method("+".join(recipe.name for recipe in recipes), tuple(parts), tuple(rewards))


def _check_replacement(owner: Recipe, old: Part, claimant: Recipe, new: Part) -> None:
    """Refuses `new` in the slot of `old`, unless that is a base's stage that may be replaced."""
    stage = new.stage.name.lower()
    if not new.stage.exclusive:
        raise UserError(
            f"{owner.name} and {claimant.name} both have a part named {new.name!r}. Leave "
            f"{claimant.name} out, and use the settings under method.{new.name}."
        )
    require(
        owner.base,
        f"{owner.name} and {claimant.name} both replace the {stage}, and a method has only one. "
        "Leave one out.",
    )
    require(
        old == new or new.stage not in owner.defines,
        f"{claimant.name} replaces the {stage}, which is what defines {owner.name}. Add "
        f"{claimant.name} to another base, such as grpo.",
    )


def check_whole(method: Method) -> None:
    """Refuses a configured method with an empty exclusive stage, or with shaping that is lost."""
    for part in method.parts:
        require(
            part.active() or not part.stage.exclusive,
            f"{part.name} is switched off, which leaves {method.name} with no "
            f"{part.stage.name.lower()}. Switch it on, or leave it out.",
        )
    transforms = method.active(Transform)
    (estimator,) = (part for part in transforms if part.stage is Stage.ADVANTAGE)
    for part in transforms:
        require(
            part.stage is not Stage.SHAPE or not part.changes_rewards or estimator.reads_rewards,
            f"{part.name} changes the total reward, which {estimator.name} never reads: it works "
            f"from the separate rewards. Leave {part.name} out or switch it off, or write it as a "
            "reward function.",
        )
