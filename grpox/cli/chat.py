"""`grpox sample --chat`: a conversation with a model, a line at a time."""

import contextlib
import sys
from collections.abc import Iterator

from grpox.api.sample import as_examples, sampling_config
from grpox.build.sampler import Sampler
from grpox.cli import display
from grpox.config.resolve import Tree
from grpox.core.errors import UserError
from grpox.core.example import Messages
from grpox.runs.progress import Progress
from grpox.runtime import compilation, terminal

_NEW_CONVERSATION = "/new"


def chat(given: Tree) -> None:
    """Replies to each line of standard input, with the earlier turns as context."""
    config, progress = sampling_config(given), Progress()
    is_typed = sys.stdin.isatty()
    with contextlib.ExitStack() as resources, compilation.explaining_memory():
        sampler = Sampler(config, 1, resources, progress.warn)
        if not sampler.has_chat_template:
            progress.warn("The model has no chat template, so it gets the turns as plain text.")
        if is_typed:
            progress.say(f"Type a message. {_NEW_CONVERSATION} starts afresh, and Ctrl-D ends.")
        messages: Messages = []
        for line in _lines("> " if is_typed else ""):
            if line == _NEW_CONVERSATION:
                messages = []
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                rows = sampler(as_examples(asked, config))
            except UserError as error:
                if not (is_typed and messages):
                    raise
                progress.say(f"Error: {error} Type {_NEW_CONVERSATION} to start afresh.")
                continue
            display.print_completions(rows)
            messages = [*asked, {"role": "assistant", "content": rows[0]["completion"]}]


def _lines(prompt: str) -> Iterator[str]:
    """The lines of standard input that are not blank."""
    with contextlib.suppress(EOFError):
        while True:
            if line := terminal.ask(prompt).strip():
                yield line
