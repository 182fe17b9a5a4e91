"""The chat recipe against random padded batches on a GPU, in loss tokens a second.

    python -m benchmarks.chat_gpu [MODEL]

MODEL is a Hub name, or a folder that needs to hold only a config and a tokenizer: the weights are
random, which does not change the speed. SFTTrainer joins in if trl is installed.
"""

import argparse
import importlib.util
from functools import partial

import torch
import transformers

from benchmarks import chat_data
from benchmarks.chat_training import Setting, be_quiet, compare
from benchmarks.harness import print_setting
from recipes.pretrained import load_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=chat_data.MODEL)
    parser.add_argument("--chats", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=40, help="Start no round that ends later.")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    be_quiet()
    # cuDNN's attention builds a plan for each new shape, which would cripple padded batches.
    torch.backends.cuda.enable_cudnn_sdp(False)
    print_setting("torch", "transformers", "lightning")
    with torch.device(options.device):
        model = load_model(options.model, True, {}, "float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chats, name = chat_data.training_chats(options.chats)
    where = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{where}, bf16 autocast, {len(chats)} {name}")
    setting = Setting(model, tokenizer, chats, options.device)
    contenders = {f"Recipe, {n} packed rows": partial(setting.recipe, n) for n in (8, 16)}
    contenders |= {
        f"Random padded batches of {n}": partial(setting.padded_loop, n) for n in (8, 16)
    }
    if importlib.util.find_spec("trl"):
        contenders["SFTTrainer, defaults"] = setting.trl
        contenders["SFTTrainer, batches of 16, no checkpointing"] = partial(
            setting.trl, per_device_train_batch_size=16, gradient_checkpointing=False
        )
    compare(setting, contenders, options.rounds, warm_up=True, budget_seconds=options.seconds)


if __name__ == "__main__":
    main()
