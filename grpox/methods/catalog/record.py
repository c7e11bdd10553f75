"""Reads each built-in method's record: what it is for, what is known of it, and how it fails."""

import dataclasses
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Literal

Dimension = Literal[
    "stability and efficiency", "advantage", "length", "credit", "exploration", "domain"
]
Technique = Literal[
    "baseline",
    "learned values",
    "ranking",
    "reward shaping",
    "reweighting",
    "entropy",
    "ratio and clip",
    "filtering",
    "branching",
    "written feedback",
    "replay",
    "teacher",
    "beyond text",
]
Level = Literal["confirmed", "disputed", "compared", "claimed", "none"]
Source = Literal["paper", "abstract", "code", "secondary"]
Verdict = Literal["better", "worse", "cannot tell", "not compared"]
Basis = Literal["seen", "reported", "derived"]

TECHNIQUES: dict[Technique, str] = {
    "baseline": "Centres or scales rewards in its own way",
    "learned values": "Has a second model predict the reward",
    "ranking": "Uses the order or the quantiles of rewards",
    "reward shaping": "Adds to the reward, or replaces it",
    "reweighting": "Turns groups or tokens up, down or off",
    "entropy": "Reads the policy's uncertainty",
    "ratio and clip": "Changes the importance ratio, or what bounds it",
    "filtering": "Drops prompts or completions, or draws them again",
    "branching": "Samples on from the middle of a completion",
    "written feedback": "Puts critiques or lessons into the prompt",
    "replay": "Trains again on good completions",
    "teacher": "Learns from another model's distribution",
    "beyond text": "Reads or produces images",
}
LEVELS: dict[Level, str] = {
    "confirmed": "Another group's paper finds a gain too",
    "disputed": "Other groups' papers disagree with its authors, or with each other",
    "compared": "Its authors give figures against another method, or in an ablation",
    "claimed": "Its authors report a gain, but we have no figures against another method",
    "none": "We know of no experiment that tests it on a language or flow model",
}
SOURCES: dict[Source, str] = {
    "paper": "the paper's text",
    "abstract": "the abstract",
    "code": "the authors' repository",
    "secondary": "secondary sources",
}


@dataclasses.dataclass(frozen=True)
class Published:
    """What has been published on a method. Nothing in it is a result of ours.

    Attributes:
        level: how far the evidence goes, as far as we have read; see `LEVELS`.
        source: where we read the result.
        result: the models, the tasks and the gain; seeds and intervals where we know of them.
        others: what other groups' papers find.
    """

    level: Level
    source: Source
    result: str
    others: str = ""


@dataclasses.dataclass(frozen=True)
class Finding:
    """What our own runs of a method show.

    Attributes:
        verdict: on the probe or study that the text names, and against GRPO unless the text
            names another arm.
        text: the finding in words. Its figures stay on the page.
        page: that page under docs/, with the section's anchor.
    """

    verdict: Verdict
    text: str
    page: str


@dataclasses.dataclass(frozen=True)
class Failure:
    """A known way for a method to fail.

    Attributes:
        basis: `seen` in our own runs, `reported` by others, or `derived` by us from its equations.
        text: what happens, and any way out.
        page: for one that is `seen`, the page under docs/ that shows it, if one still does.
    """

    basis: Basis
    text: str
    page: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What is known of a built-in method. Its fields are the keys of `methods/records/NAME.toml`.

    Attributes:
        summary: what it does, in a line.
        paper: where it was published.
        dimensions: the problems that it addresses, the primary one first.
        techniques: how it goes about them.
        evidence: what our equations and defaults rest on: the paper, the authors' code, or a
            secondary source.
        ours: choices that grpox makes and the paper does not.
        published: the results that others report.
        finding: the results of our own runs.
        failures: its known ways to fail.
    """

    summary: str
    paper: str
    dimensions: Sequence[Dimension]
    techniques: Sequence[Technique]
    evidence: str
    ours: Sequence[str] = ()
    published: Published
    finding: Finding
    failures: Sequence[Failure]


def _read_record(text: str) -> Record:
    fields = tomllib.loads(text)
    fields["published"] = Published(**fields["published"])
    fields["finding"] = Finding(**fields["finding"])
    fields["failures"] = [Failure(**failure) for failure in fields["failures"]]
    return Record(**fields)


RECORDS: dict[str, Record] = {
    file.name.removesuffix(".toml"): _read_record(file.read_text("utf-8"))
    for file in (resources.files("grpox.methods") / "records").iterdir()
    if file.name.endswith(".toml")
}
