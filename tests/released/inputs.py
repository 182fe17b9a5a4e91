"""The made-up data that the saved runs trained on. Any change here makes them useless."""

import json

import numpy as np
from PIL import Image

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "one", "two", "three", "cat", "dog", "runs", "sleeps"]


def write_cifar10(folder):
    random = np.random.RandomState(0)
    batches = folder / "cifar" / "cifar-10-batches-bin"
    batches.mkdir(parents=True)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        pixels = random.randint(1, 256, (10, 3072))
        np.column_stack([np.arange(10), pixels]).astype(np.uint8).tofile(batches / f"{name}.bin")


def write_image_folder(folder):
    """Two classes, with one damaged file and one copy."""
    random = np.random.RandomState(1)
    for name in ("cat", "dog"):
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(20):
            blocks = random.randint(0, 256, (6, 8, 3)).astype(np.uint8)
            image = Image.fromarray(blocks.repeat(5, axis=0).repeat(5, axis=1))
            image.save(folder / "photos" / name / f"{number}.bmp")
    (folder / "photos/cat/damaged.jpg").write_bytes(b"not a photo")
    (folder / "photos/dog/copy.bmp").write_bytes((folder / "photos/dog/3.bmp").read_bytes())


def write_memmap(folder):
    random = np.random.RandomState(2)
    np.save(folder / "x.npy", random.normal(3, 2, (60, 5)).astype(np.float32))
    np.save(folder / "y.npy", np.arange(60, dtype=np.int64) % 3)


def write_chat_sft(folder):
    random = np.random.RandomState(3)
    with (folder / "chats.jsonl").open("w", newline="\n") as file:
        for _ in range(40):
            question, reply = (" ".join(random.choice(WORDS, count)) for count in (4, 6))
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            print(json.dumps({"messages": turns}), file=file)
    _write_base_model(folder / "base")


def write_pretrain(folder):
    np.save(folder / "tokens.npy", np.random.RandomState(4).randint(0, 256, 800).astype(np.uint16))
    _write_base_model(folder / "base")


def _write_base_model(folder):
    """A tiny model, and a tokenizer with one token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHATML, eos_token="<|im_end|>"
    )
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


WRITERS = {
    "cifar10": write_cifar10,
    "image_folder": write_image_folder,
    "memmap": write_memmap,
    "chat_sft": write_chat_sft,
    "pretrain": write_pretrain,
}
