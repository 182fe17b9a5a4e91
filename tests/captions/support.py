import json
from functools import cache

import torch
from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel, SiglipProcessor

from datamodules import ImageCaptionDataModule
from tests.images.photos import short
from tests.text.support import make_tokenizer

LENGTH = 12


@cache
def tiny_processor():
    tokenizer = make_tokenizer(
        pad_token="</s>", model_max_length=LENGTH, model_input_names=["input_ids"]
    )
    return SiglipProcessor(SiglipImageProcessor(size={"height": 16, "width": 16}), tokenizer)


def tiny_siglip():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = {"vocab_size": len(tiny_processor().tokenizer), "max_position_embeddings": LENGTH}
    text |= {"bos_token_id": 0, "eos_token_id": 1}
    vision = {"image_size": 16, "patch_size": 4}
    torch.manual_seed(0)
    model = SiglipModel(SiglipConfig(text_config=sizes | text, vision_config=sizes | vision))
    torch.nn.init.constant_(model.logit_bias, -2)
    return model


def saved_siglip(folder):
    tiny_siglip().save_pretrained(folder)
    tiny_processor().save_pretrained(folder)
    return str(folder)


def jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def captioned(root, *arguments, **options):
    defaults = {"image_size": 8, "val_split": 0, "num_workers": 0, "shuffle": False}
    return ImageCaptionDataModule(root, *arguments, **defaults | options)


def captions_in(dm, split="train"):
    data = dm.parts[split]
    rows = data.rows.array().tolist()
    return {short(dm, data.names[row]): data.data.target.of_image(row) for row in rows}


def issues(dm, kind):
    return {short(dm, one.item): one for one in dm.report if one.issue == kind}
