"""The made-up data that the saved runs trained on. Any change here makes them useless."""

import json

import numpy as np
import torch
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


def write_table(folder):
    """Passengers with an id, a missing age here and there, and one row without a label."""
    random = np.random.RandomState(5)
    lines = ["PassengerId,Sex,Age,Fare,Survived"]
    for number in range(1, 61):
        sex, age = random.choice(["male", "female"]), random.randint(1, 70)
        survived = "" if number == 7 else int(sex == "female")
        age = age if number % 9 else ""
        lines.append(f"{number},{sex},{age},{random.uniform(5, 90):.2f},{survived}")
    (folder / "train.csv").write_text("\n".join(lines) + "\n")


def write_segmentation(folder):
    from transformers import SegformerConfig

    (folder / "scenes/masks").mkdir(parents=True)
    for name, label, (left, top, width, height) in _write_scenes(folder / "scenes/images"):
        mask = np.zeros((32, 32), np.uint8)
        mask[top : top + height, left : left + width] = label
        Image.fromarray(mask).save(folder / "scenes/masks" / f"{name}.png")
    sizes = {"hidden_sizes": [4], "depths": [1], "sr_ratios": [1], "num_attention_heads": [1]}
    patches = {"patch_sizes": [3], "strides": [4], "mlp_ratios": [1]}
    config = SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=4, **sizes, **patches)
    config.save_pretrained(folder / "segformer")


def write_detection(folder):
    images, boxes = [], []
    for number, (name, label, box) in enumerate(_write_scenes(folder / "scenes/images")):
        images.append({"id": number, "file_name": f"{name}.bmp", "width": 32, "height": 32})
        boxes.append({"id": number, "image_id": number, "category_id": label, "bbox": box})
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    coco = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "scenes/annotations.json").write_text(json.dumps(coco))
    backbone = {
        "architecture": "test_resnet",
        "model_args": {"channels": [4, 4, 4, 4], "stem_width": 2},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (folder / "backbone").mkdir()
    (folder / "backbone/config.json").write_text(json.dumps(backbone))


def write_image_caption(folder):
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel, SiglipProcessor

    random = np.random.RandomState(7)
    for name, _, _ in _write_scenes(folder / "captioned"):
        (folder / "captioned" / f"{name}.txt").write_text(" ".join(random.choice(WORDS, 3)))
    limits = {"model_max_length": 20, "model_input_names": ["input_ids"]}
    tokenizer = _byte_tokenizer(pad_token="<|im_end|>", **limits)
    images = SiglipImageProcessor(size={"height": 16, "width": 16})
    SiglipProcessor(images, tokenizer).save_pretrained(folder / "siglip")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 1
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 20}
    text |= {"bos_token_id": 0, "eos_token_id": 1}
    vision = {"image_size": 16, "patch_size": 4}
    model = SiglipModel(SiglipConfig(text_config=sizes | text, vision_config=sizes | vision))
    _with_fixed_weights(model).save_pretrained(folder / "siglip")


def write_dpo(folder):
    random = np.random.RandomState(8)
    with (folder / "pairs.jsonl").open("w", newline="\n") as file:
        for _ in range(30):
            texts = (" ".join(random.choice(WORDS, count)) for count in (4, 5, 5))
            pair = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
            print(json.dumps(pair), file=file)
    _write_base_model(folder / "base")


def _write_scenes(folder):
    """Yields each image's name, and the class and box of its one object. The last is damaged."""
    random = np.random.RandomState(6)
    folder.mkdir(parents=True)
    for number in range(21):
        pixels = random.randint(0, 128, (8, 8, 3)).astype(np.uint8).repeat(4, 0).repeat(4, 1)
        left, top, width, height = map(int, [*random.randint(0, 12, 2), *random.randint(10, 20, 2)])
        pixels[top : top + height, left : left + width, number % 2] = 255
        Image.fromarray(pixels).save(folder / f"{number}.bmp")
        yield str(number), number % 2 + 1, [left, top, width, height]
    (folder / "20.bmp").write_bytes(b"not a photo")


def _byte_tokenizer(**options):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", **options)


def _with_fixed_weights(model):
    """A LoRA or DPO checkpoint is right only beside the very weights that its run began with."""
    random = np.random.RandomState(9)
    for name, weights in sorted(model.named_parameters()):
        if "norm" not in name:
            weights.data[...] = torch.tensor(random.normal(0, 0.02, tuple(weights.shape)))
    return model


def _write_base_model(folder):
    """A tiny model, and a tokenizer with one token for each byte."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = _byte_tokenizer(chat_template=CHATML)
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
    _with_fixed_weights(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)


WRITERS = {
    "cifar10": write_cifar10,
    "image_folder": write_image_folder,
    "memmap": write_memmap,
    "chat_sft": write_chat_sft,
    "pretrain": write_pretrain,
    "table": write_table,
    "segmentation": write_segmentation,
    "detection": write_detection,
    "image_caption": write_image_caption,
    "dpo": write_dpo,
}
