"""Tiny vision-language models and their processors, made on the spot."""

from functools import cache

import torch
import transformers

from tests.text.support import make_tokenizer

FAMILIES = ("smolvlm", "qwen", "gemma", "llava")
_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def _template(picture, start="{{ bos_token }}"):
    return (
        f"{start}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{picture}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(*markers, **named):
    markers = ("<|im_start|>", "<|im_end|>", *markers)
    return make_tokenizer(None, markers=markers, eos_token="<|im_end|>", pad_token="</s>", **named)


@cache
def make_processor(family):
    if family == "smolvlm":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        tokenizer = _tokenizer("<global-img>", *tiles)
        return transformers.Idefics3Processor(images, tokenizer, 4, _template("<image>"))
    if family == "qwen":
        markers = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
        images = transformers.Qwen2VLImageProcessor(patch_size=7, min_pixels=196, max_pixels=4000)
        tokenizer, videos = (
            _tokenizer(*markers, "<|video_pad|>"),
            transformers.Qwen2VLVideoProcessor(),
        )
        return transformers.Qwen2VLProcessor(images, tokenizer, videos, _template("".join(markers)))
    if family == "gemma":
        named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        tokenizer = _tokenizer(extra_special_tokens=named)
        return transformers.Gemma3Processor(images, tokenizer, _template("<boi>"), 4)
    # LLaVA's template leaves it to the tokenizer to put a token before the text.
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    tokenizer = _tokenizer("<image>")
    tokenizer.add_bos_token = True
    return transformers.LlavaProcessor(
        images, tokenizer, 8, "default", _template("<image>", ""), num_additional_image_tokens=1
    )


def make_model(family):
    tokenizer = make_processor(family).tokenizer
    text, token_id = _TEXT | {"vocab_size": len(tokenizer)}, tokenizer.convert_tokens_to_ids
    if family == "smolvlm":
        config = transformers.Idefics3Config(
            text_config=text | {"model_type": "llama"},
            vision_config=_VISION,
            image_token_id=token_id("<image>"),
            scale_factor=2,
            pad_token_id=None,
        )
    elif family == "qwen":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 7}
        config = transformers.Qwen2VLConfig(
            text_config=text | {"rope_parameters": rope},
            vision_config=vision,
            image_token_id=token_id("<|image_pad|>"),
        )
    elif family == "gemma":
        layers = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
        config = transformers.Gemma3Config(
            text_config=text | layers,
            vision_config=_VISION,
            image_token_index=token_id("<soft>"),
            mm_tokens_per_image=4,
        )
    else:
        config = transformers.LlavaConfig(
            text_config=text | {"model_type": "llama"},
            vision_config=_VISION | {"model_type": "clip_vision_model"},
            image_token_index=token_id("<image>"),
            vision_feature_layer=-1,
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if family == "gemma":  # It starts at zero, which would hide the pictures.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model
