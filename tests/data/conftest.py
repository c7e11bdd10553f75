"""Small tokenizers with one token for each character, so that lengths can be counted by eye."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

CHAT = (
    "{{ bos_token or '' }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}{{ extra }}"
)


def _tokenizer(adds=None, chat=CHAT):
    """`adds` is what the tokenizer puts around a text by itself, such as "<s> $A"."""
    vocabulary = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    if adds:
        specials = [("<s>", 1), ("</s>", 2)]
        backend.post_processor = processors.TemplateProcessing(adds, special_tokens=specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>" if adds else None,
        eos_token="</s>",
        chat_template=chat,
    )


@pytest.fixture(scope="session")
def make_tokenizer():
    return _tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return _tokenizer()
