"""Makes a folder in saved/: `python make.py NAME`, with PYTHONPATH at a checkout of that release.

For each run it keeps the config, a checkpoint from the middle of the first epoch, that checkpoint's
validation scores, the weights at the end of the unbroken run, and the data's issues.csv.
"""

import contextlib
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import Strategy

SAVED = Path(__file__).resolve().with_name("saved")
# In the saved files, this stands for the folder in which the run was started.
FOLDER = "/FOLDER"
COMMON = "--trainer.max_epochs=2 --trainer.accelerator=cpu --trainer.precision=32-true"
OPTIONS = {
    "cifar10": """--model.widths=[4,4,4] --model.lr=0.01 --data.data_dir=cifar --data.download=false
        --data.batch_size=8 --data.augment=[{"class_path":"Cutout"}]""",
    "image_folder": """--model.network=small --model.pretrained=false --model.widths=[4,4,4]
        --model.lr=0.01 --data.root=photos --data.image_size=24 --data.batch_size=6
        --data.mixup=0.2 --data.balance=oversample""",
    "memmap": """--model.hidden=[8] --data.data=x.npy --data.labels=y.npy --data.batch_size=4
        --effective_batch_size=8 --seed_everything=5""",
    "chat_sft": """--model.model=base --model.lr=0.003 --data.data=chats.jsonl --data.batch_size=2
        --data.max_length=192""",
    "pretrain": """--model.model=base --model.lr=0.003 --data.data=tokens.npy --data.seq_len=16
        --data.batch_size=4 --trainer.accumulate_grad_batches=2""",
    "table": """--model.hidden=[8] --data.data=train.csv --data.labels=Survived --data.fill=median
        --data.batch_size=8""",
    "segmentation": """--model.network=segformer/ --data.root=scenes --data.image_size=32
        --data.batch_size=6""",
    "detection": """--model.network=local-dir:backbone --model.pretrained=false --data.root=scenes
        --data.image_size=32 --data.batch_size=6""",
    "image_caption": """--model.model=siglip --model.lr=0.003 --data.root=captioned
        --data.batch_size=6""",
    "dpo": """--model.model=base --model.lr=0.003 --model.lora_rank=2 --model.max_new_tokens=2
        --data.data=pairs.jsonl --data.batch_size=6 --data.max_length=192""",
}
_RECIPES = {"table": "memmap"}


def run_recipe(name, *arguments):
    """Run a recipe's command line in this process, and return its Trainer if it has one."""
    from recipes import detector

    connect = mock.patch.object(Strategy, "connect", autospec=True, side_effect=Strategy.connect)
    # At their real widths, the detector's heads would take megabytes.
    home = sys.modules.get("recipes.detection_networks", detector)  # The releases have that one.
    narrow = mock.patch.multiple(home, _PYRAMID_CHANNELS=4, _HEAD_WIDTH=4)
    pyramid = mock.patch.object(home._Pyramid, "out_channels", 4)
    with mock.patch.object(sys, "argv", [name, *arguments]), connect as connected, narrow, pyramid:
        runpy.run_module(f"recipes.{_RECIPES.get(name, name)}", run_name="__main__")
    return connected.call_args.args[1].trainer if connected.called else None


def save_after_two_steps(model, *_):
    if model.global_step == 2 and not Path("middle.ckpt").exists():
        model.trainer.save_checkpoint("middle.ckpt")


def without_folder(value):
    if isinstance(value, dict):
        value.update({key: without_folder(item) for key, item in value.items()})
    if isinstance(value, list):
        return [without_folder(item) for item in value]
    return value.replace(str(Path.cwd()), FOLDER) if isinstance(value, str) else value


def save_run(name, out):
    with mock.patch.object(L.LightningModule, "on_train_batch_end", save_after_two_steps):
        trainer = run_recipe(name, "fit", *COMMON.split(), *OPTIONS[name].split())
    config = Path(trainer.log_dir, "config.yaml")
    (out / f"{name}.yaml").write_text(without_folder(config.read_text()))
    torch.save(without_folder(torch.load("middle.ckpt")), out / f"{name}.ckpt")
    validated = run_recipe(name, "validate", "--ckpt_path=middle.ckpt", *COMMON.split())
    results = {key: float(value) for key, value in validated.callback_metrics.items()}
    results["weights"] = dict(trainer.lightning_module.state_dict())
    torch.save(results, out / f"{name}-results.pt")
    run_recipe(name, "inspect", f"--config={config}")
    (out / f"{name}-issues.csv").write_text(without_folder(Path("report/issues.csv").read_text()))


if __name__ == "__main__":
    from inputs import WRITERS

    torch.set_num_threads(1)
    release, *names = sys.argv[1:]
    (SAVED / release).mkdir(exist_ok=True)
    for name in names or WRITERS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            WRITERS[name](Path.cwd())
            save_run(name, SAVED / release)
