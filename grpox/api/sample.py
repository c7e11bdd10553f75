"""`grpox.sample`."""

import contextlib
from typing import Any

from grpox.build.data import read_examples, read_questions
from grpox.build.models import find_run
from grpox.build.sampler import Sampler
from grpox.config import resolve
from grpox.config.limits import MAX_GROUP
from grpox.config.resolve import Tree
from grpox.config.schema import Config
from grpox.core.errors import require
from grpox.core.example import Messages
from grpox.data.examples import Examples
from grpox.runs import resume
from grpox.runs.progress import Progress
from grpox.runtime import compilation

# The settings, by prefix, that sampling from a run takes over from the run's config.
_INHERITED = ("prompt.", "sampler.", "seed", "model.dtype", "model.image_splitting")
_INHERITED_FOR_DATA = ("data.prompt_column", "data.images", "batch.prompts", "batch.group_size")


def sample(
    prompt: str | Messages | None = None,
    config: Any = None,
    *,
    samples: int = 1,
    limit: int | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Completions by `model` of one prompt, or of each row of `data`. Nothing is scored.

    A run as `model` brings its prompt format, sampler settings, seed and lessons.

    Args:
        prompt: a user's question, or a list of chat messages. It replaces any `data` in `config`.
        config: as for `train`.
        samples: the completions of each prompt.
        limit: use only the first so many rows of `data`.
        **settings: `model`, `data`, and sections such as `sampler={"temperature": 0}`.

    Returns:
        For each completion, the prompt's `index`, the number of the `sample`, the `prompt`, the
        `completion`, and whether it `finished` before `sampler.max_new_tokens`.
    """
    require(
        isinstance(samples, int) and 1 <= samples <= MAX_GROUP,
        f"--samples is {samples!r}, but must be a whole number from 1 to {MAX_GROUP:,}.",
    )
    require(
        limit is None or (isinstance(limit, int) and limit > 0),
        f"--limit is {limit!r}, but must be a whole number from 1.",
    )
    keywords = resolve.read(settings)
    given = resolve.merge(resolve.read(config), keywords)
    if prompt is None:
        require(_names_data(given), "No prompt is given. Give one, or a file of them as --data.")
        resolved = sampling_config(given, reads_data=True)
        examples = read_questions(resolved, resolved.data.source, resolved.data.split)
    else:
        require(not _names_data(keywords), "Give a prompt or --data, but not both.")
        resolved = sampling_config(given)
        examples = as_examples(prompt, resolved)
    with contextlib.ExitStack() as resources, compilation.explaining_memory():
        return Sampler(resolved, samples, resources, Progress().warn)(examples, limit)


def sampling_config(given: Tree, reads_data: bool = False) -> Config:
    """The given settings, on top of those of a run that they name as the model."""
    name = resolve.flatten(given).get("model.name")
    require(name, "No model is given. Add --model with a hub id, a folder or a run.")
    if run := find_run(str(name)):
        prefixes = _INHERITED + _INHERITED_FOR_DATA if reads_data else _INHERITED
        record = run[0].read_record()
        given = resolve.merge(resume.stored_settings(record, given, prefixes), given)
    if not reads_data:
        given = resolve.merge(given, {"data": {"prompt_column": None, "answer_column": None}})
    return resolve.resolve(given)


def as_examples(prompt: str | Messages, config: Config) -> Examples:
    """A data set of one row. A chat model gets text as a user's message."""
    is_messages = isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)
    require(
        (isinstance(prompt, str) or is_messages) and prompt,
        f"The prompt is {prompt!r:.80}, but must be some text or a list of chat messages. Give "
        "several prompts as `data`.",
    )
    return read_examples(config, [{"prompt" if is_messages else "question": prompt}], "train")


def _names_data(settings: Tree) -> bool:
    return settings.get("data", {}).get("source") is not None
