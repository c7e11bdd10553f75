"""The embedded model: a small Llama over printable ASCII, which needs no download."""

import atexit
import shutil
import tempfile
from pathlib import Path

from grpox.core.errors import require
from grpox.models.architecture import Architecture
from grpox.models.source import ModelSource, describe, write_json

NAME = "tiny"
_HEAD_DIM = 16


def tiny_model(width: int, layers: int) -> ModelSource:
    """Its config and tokenizer, in a temporary folder. `Decoder.init` gives its weights."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    require(width % _HEAD_DIM == 0, f"model.width is {width}; use a multiple of {_HEAD_DIM}.")
    special = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    tokens = [*special.values(), "\n", *map(chr, range(32, 127))]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="</s>", **special)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(tokens),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // _HEAD_DIM,
        "max_position_embeddings": 4096,
        "rope_theta": 1000.0,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    folder = Path(tempfile.mkdtemp(prefix="grpox-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tokenizer.save_pretrained(folder)
    write_json(folder / "config.json", config)
    return describe(NAME, folder, None, Architecture.from_config(config), tokenizer)
