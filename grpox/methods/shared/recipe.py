"""A recipe: what a published method changes in GRPO."""

import dataclasses

from grpox.core.parts import Part, Stage


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A base method or a plug-in. A built-in one has its record in `methods/records/NAME.toml`.

    Attributes:
        name: what `--method` calls it.
        parts: those in which it differs from GRPO, whose parts fill every place that is left open.
        base: whether it is a base, of which a method has one, or a plug-in.
        defines: the exclusive stages of a base that no plug-in may replace.
        rewards: built-in rewards that it adds to the user's.
        fallbacks: parts that take the place of GRPO's only if no other recipe fills that place.
    """

    name: str
    parts: tuple[Part, ...]
    base: bool = False
    defines: tuple[Stage, ...] = ()
    rewards: tuple[str, ...] = ()
    fallbacks: tuple[Part, ...] = ()
