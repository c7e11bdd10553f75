"""A row of a data set, and a completion of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    """One prompt, as the data set gives it.

    Attributes:
        prompt: plain text or chat messages, before any template.
        answer: the reference answer, if the row has one. Numbers arrive as text.
        columns: every other field of the row under its own name, the answer's column included.
        origin: where the row came from, for messages: "train.jsonl, line 3".
        is_question: the text is a user's question, so a chat model gets it as a message. Text
            in a `prompt` column is not: as in TRL, it goes to the model as it stands.
    """

    prompt: str | Messages
    answer: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""
    is_question: bool = False


@dataclass(frozen=True)
class Completion:
    """What a reward scores.

    Attributes:
        example: the row that was answered.
        text: the decoded answer without special tokens, starting with any prefilled text.
        ids: the sampled token ids, without padding.
        finished: whether it ended by itself and was not cut off at `max_tokens`.
        max_tokens: the cap it was sampled under.
    """

    example: Example
    text: str
    ids: Sequence[int] = ()
    finished: bool = True
    max_tokens: int = 0
