"""What transformers makes of each chat template in TRL's package, for chat_templates.rs."""

import json
import re
import sys
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import TokenizersBackend
from transformers.utils import chat_template_utils

request = json.loads(sys.argv[1])
root = Path(request["root"])
package = Path(find_spec("trl").origin).parent
sources = {path.stem: path.read_text() for path in sorted(package.glob("chat_templates/*.jinja"))}
NAMED_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
# The usual spellings of special tokens. Tags for thinking and tool calls are ordinary text.
SPECIAL_TOKEN = (
    r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]"
)


class FixedClock(datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


chat_template_utils.datetime = FixedClock


def train_tokenizer():
    """Returns a small byte-level tokenizer that has the special tokens of every template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(sources.values(), trainer)
    special = sorted(set(re.findall(SPECIAL_TOKEN, "".join(sources.values()))))
    tokenizer.add_special_tokens([*NAMED_TOKENS.values(), *special])
    tokenizer.save(str(root / "tokenizer.json"))
    return TokenizersBackend(tokenizer_object=tokenizer, **NAMED_TOKENS)


tokenizer = train_tokenizer()


def apply(name, row, count, **options):
    """Applies a template to the row's first messages. Returns None if the template refuses them."""
    try:
        return tokenizer.apply_chat_template(
            row["messages"][:count],
            tools=row.get("tools"),
            chat_template=sources[name],
            **row.get("chat_template_kwargs", {}),
            **options,
        )
    except Exception:
        return None


def twin_reply(name, row, turn):
    """Returns the text of one turn under the assistant mask of the `_training` twin."""
    twin = f"{name}_training"
    encoded = twin in sources and apply(twin, row, turn + 1, return_assistant_tokens_mask=True)
    if not encoded:
        return None
    mask = "".join(map(str, encoded["assistant_masks"]))
    runs = [encoded["input_ids"][run.start() : run.end()] for run in re.finditer("1+", mask)]
    return tokenizer.decode(runs[-1]) if runs else ""


def describe_turn(name, row, turn):
    return {
        "prompt_ids": apply(name, row, turn, add_generation_prompt=True, return_dict=False),
        "whole": apply(name, row, turn + 1, tokenize=False),
        "twin_reply": twin_reply(name, row, turn),
    }


def describe(name):
    probe = [
        {"role": "user", "content": "ASKED"},
        {"role": "assistant", "content": "REPLY", "reasoning_content": "TRACE"},
    ]
    text = apply(name, {"messages": probe}, 2, tokenize=False) or ""
    # A real model lists the token that ends its turn among its EOS tokens.
    before, _, after = text.partition("REPLY")
    after_trace = before.partition("TRACE")[2]
    closing = [token for token in re.findall(SPECIAL_TOKEN, after) if token not in after_trace][:1]
    folder = root / name
    folder.mkdir()
    (folder / "chat_template.jinja").write_text(sources[name])
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMED_TOKENS))
    ends = closing + [token for token in request["other_eos_tokens"] if token in sources[name]]
    generation_config = {"eos_token_id": tokenizer.convert_tokens_to_ids(ends)}
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    rows = {
        case: [
            describe_turn(name, row, turn)
            for turn, message in enumerate(row["messages"])
            if message["role"] == "assistant"
        ]
        for case, row in request["rows"].items()
    }
    return {"is_text_only": "ASKED" in text and "REPLY" in text, "rows": rows}


print(json.dumps({name: describe(name) for name in sources}))
