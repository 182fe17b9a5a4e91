"""CausalLM under FSDP trains, resumes and saves as one unsharded process does."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from recipes.causal_lm import CausalLM
from recipes.preference_lm import DPO
from recipes.sharding import FullySharded
from tests.ranks import on_two_ranks
from tests.recipes import test_dpo
from tests.recipes.test_causal_lm import relative_error, weight_change
from tests.text.model_checks.test_watcher import check_under_ddp_and_fsdp2
from tests.text.support import module, numbered_chats, tiny_model
from tests.training import quiet_trainer

RUNS = {
    "whole": {},
    "lora": {"lora_rank": 4, "gradient_checkpointing": True},
}


class SteadyAdam(CausalLM):
    """With its usual tiny epsilon, Adam turns rounding in small gradients into whole steps."""

    def configure_optimizers(self):
        found = super().configure_optimizers()
        for group in found["optimizer"].param_groups:
            group["eps"] = 0.01
        return found


class SteadyDPO(DPO, SteadyAdam):
    pass


def train(folder, name, accumulate, resume=None, **options):
    """Clipped steps of 8 packed rows, the last one short. Returns the validation loss."""
    rows = numbered_chats(44)
    data = module(rows[:35], val=rows[35:], packing=True, max_length=80, batch_size=2, shuffle=True)
    lm = SteadyAdam(
        tiny_model(tie_word_embeddings=True),
        lr=0.01,
        output_dir=folder / name,
        max_new_tokens=3,
        **RUNS[name],
    )
    saver = ModelCheckpoint(
        folder / f"{name}-steps", "{step}", every_n_train_steps=1, save_top_k=-1
    )
    options = {"max_epochs": 1, "gradient_clip_val": 0.5, "enable_checkpointing": True} | options
    trainer = quiet_trainer(accumulate_grad_batches=accumulate, callbacks=[saver], **options)
    trainer.fit(lm, data, ckpt_path=resume)
    assert all(isinstance(p, DTensor) == ("strategy" in options) for p in lm.parameters())
    return trainer.validate(lm, data, verbose=False)[0]["val_loss"]


def change(folder):
    weights = torch.nn.utils.parameters_to_vector
    saved = AutoModelForCausalLM.from_pretrained(folder)
    assert saved.config.architectures == ["LlamaForCausalLM"]
    return (
        weights(saved.parameters()) - weights(tiny_model(tie_word_embeddings=True).parameters())
    ).detach()


def sharded_runs(folder, accumulate, **options):
    for name in RUNS:
        loss = train(folder / "sharded", name, accumulate, strategy="fsdp2", **options)
        (folder / f"{name}-{os.environ.get('RANK', 0)}.loss").write_text(str(loss))
        first_step = folder / "sharded" / f"{name}-steps" / "step=1.ckpt"
        train(folder / "resumed", name, accumulate, first_step, strategy="fsdp2", **options)


class UntrainedMarkers(SteadyAdam):
    """Writes checkpoints as 0.1.0 did, whose LoRA trained no rows of the embeddings."""

    def add_tokens(self, tokens):
        pass

    def on_save_checkpoint(self, checkpoint):
        pass


def train_base_model(folder, kind, resume=None, **options):
    """Three steps of LoRA on a model that does not stop at the template's stop token."""
    model = tiny_model(tie_word_embeddings=True)
    model.generation_config.eos_token_id = None
    lm = kind(model, lr=0.01, lora_rank=4, output_dir=folder / "model", max_new_tokens=0)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = quiet_trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True, **options)
    trainer.fit(lm, module(numbered_chats(12), batch_size=2, val_split=0), ckpt_path=resume)


def resume_old_checkpoints(folder):
    for name, strategy in (("ddp", "ddp"), ("shards", FullySharded(True))):
        train_base_model(folder / name, UntrainedMarkers, strategy=strategy, devices=2)
        step = folder / name / "step=1.ckpt"
        train_base_model(folder / f"{name}-resumed", SteadyAdam, step, strategy="fsdp2", devices=2)


def assert_same_as_one_process(folder, tolerance, **options):
    for name in RUNS:
        loss = train(folder / "plain", name, 4, **options)
        assert float((folder / f"{name}-0.loss").read_text()) == pytest.approx(loss, rel=tolerance)
        expected = change(folder / "plain" / name)
        for run in ("sharded", "resumed"):
            assert (change(folder / run / name) - expected).norm() < tolerance * expected.norm()


def preference_loss(accumulate, **options):
    """The validation loss after some steps of DPO. One rank's last validation batch is a filler."""
    data = test_dpo.module(test_dpo.PAIRS[:8], val=test_dpo.PAIRS[8:], batch_size=1, packing=True)
    trainer = quiet_trainer(max_epochs=1, accumulate_grad_batches=accumulate, **options)
    trainer.fit(SteadyDPO(tiny_model(), lr=0.01, max_new_tokens=3), data)
    return float(trainer.callback_metrics["val_loss"])


def test_two_ranks_equal_one_process_under_fsdp_and_ddp(tmp_path):
    pytest.importorskip("peft")
    on_two_ranks(__name__, tmp_path)
    assert_same_as_one_process(tmp_path, 1e-4)
    assert relative_error(torch.load(tmp_path / "ddp-0.pt"), weight_change(12)) < 1e-5
    checkpoint = torch.load(tmp_path / "sharded" / "lora-steps" / "step=1.ckpt")
    assert not any("base_layer" in name for name in checkpoint["state_dict"])
    for name in ("ddp", "shards"):
        unbroken, resumed = (change(tmp_path / run / "model") for run in (name, f"{name}-resumed"))
        assert relative_error(resumed, unbroken) < 1e-4
    under_ddp, sharded_loss = torch.load(tmp_path / "dpo-0.pt")
    test_dpo.assert_equals_trl(under_ddp, tmp_path)
    assert sharded_loss == pytest.approx(preference_loss(4), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 0.25)])
def test_sharding_on_a_gpu_equals_plain_training(tmp_path, precision, tolerance):
    pytest.importorskip("peft")
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    try:
        with mock.patch.dict(os.environ):  # Lightning leaves ranks and a port there.
            sharded_runs(tmp_path, 4, **options)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert_same_as_one_process(tmp_path, tolerance, **options)


if __name__ == "__main__":
    sharded_runs(Path(sys.argv[1]), 2, devices=2)
    resume_old_checkpoints(Path(sys.argv[1]))
    check_under_ddp_and_fsdp2()
    step = test_dpo.one_step(2, accumulate_grad_batches=4, devices=2, strategy="ddp")
    both = step, preference_loss(2, devices=2, strategy="fsdp2")
    torch.save(both, Path(sys.argv[1], f"dpo-{os.environ['RANK']}.pt"))
    under_ddp = weight_change(2, accumulate_grad_batches=3, devices=2, strategy="ddp")
    torch.save(under_ddp, Path(sys.argv[1], f"ddp-{os.environ['RANK']}.pt"))
