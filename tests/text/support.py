"""Small tokenizers and models, made on the spot, and ways to look at batches as text."""

import json
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from datamodules import ChatSFTDataModule
from datamodules.text.viewer import loss_runs

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "the user asks and the assistant answers what is two plus two it is four system tool",
    "hello there how are you 你好 世界 question answer number reply\n\n",
] * 20


@cache
def _trained(style):
    backend = Tokenizer(models.BPE())
    if style == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=330, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(_CORPUS, trainer)
        return backend.to_str()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=100, show_progress=False))
    rules = json.loads(backend.to_str())
    vocabulary = rules["model"]["vocab"]
    for byte in range(256):
        vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    rules["model"]["byte_fallback"] = True
    return json.dumps(rules)


def make_tokenizer(template=CHATML, style="bytes", markers=("<|im_start|>", "<|im_end|>"), **named):
    """Byte-level, or SentencePiece-style with a space put before the "first" piece or "always"."""
    backend = Tokenizer.from_str(_trained(style))
    backend.add_special_tokens(
        [m if isinstance(m, AddedToken) else AddedToken(m, normalized=False) for m in markers]
    )
    named = {"bos_token": "<s>", "eos_token": "</s>"} | named
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


@cache
def usual_tokenizer():
    return make_tokenizer(eos_token="<|im_end|>")


def tiny_model(kind="llama", **overrides):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(kind, vocab_size=len(usual_tokenizer()), **sizes | overrides)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def chat(*texts, system=None):
    """A row whose turns alternate, the user's first."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def numbered_chats(count, word="reply"):
    """Distinct chats of many lengths."""
    return [chat(f"question {i}", f"{word} {i}" + " four" * (i * 7 % 23)) for i in range(count)]


def module(data, tokenizer=None, **options):
    options = {"val_split": 0, "shuffle": False} | options
    return ChatSFTDataModule(data, tokenizer or usual_tokenizer(), **options)


def sequences(batch):
    """The ids and labels of each chat in a padded or packed batch."""
    found = []
    for row, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        if "attention_mask" in batch:
            bounds = [0, int(batch["attention_mask"][row].sum())]
        else:
            bounds = [*(batch["position_ids"][row] == 0).nonzero()[:, 0].tolist(), len(ids)]
        pieces = [(ids[a:b], labels[a:b]) for a, b in pairwise(bounds)]
        found += [piece for piece in pieces if (piece[1] != -100).any()]
    return found


def shown(datamodule, split="train"):
    """Each chat of a split as text, with «» around what has loss, in the order of the data."""
    part = datamodule.parts[split]
    texts = []
    for row in part.rows.array():
        ids, has_loss, _ = part.data.read(np.array([row]))
        runs = loss_runs(datamodule.tokenizer, ids, has_loss)
        texts.append("".join(f"«{text}»" if trained else text for text, trained in runs))
    return texts


def trained(datamodule, split="train"):
    """For each chat, the stretches that have loss."""
    return [[s.partition("»")[0] for s in text.split("«")[1:]] for text in shown(datamodule, split)]
