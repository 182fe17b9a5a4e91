"""DPO: TRL's loss and gradient, a reference that is scored once, and something learnt."""

import csv
import json
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules import DataError
from recipes import preference_lm
from recipes.preference_lm import DPO
from tests.recipes.test_causal_lm import relative_error
from tests.released.make import run_recipe
from tests.text.preference.support import module, numbered_pairs, pair
from tests.text.support import CHATML, make_tokenizer, tiny_model, usual_tokenizer
from tests.training import quiet_trainer

PAIRS = numbered_pairs(11)
# TRL also counts what a template writes after the stop token, so here nothing follows it.
TEMPLATE = CHATML.replace("<|im_end|>\n", "<|im_end|>")


def tokenizer():
    return make_tokenizer(TEMPLATE, eos_token="<|im_end|>", pad_token="<s>")


def moved(model):
    """A policy that differs from its reference."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator)
    return model


class Recording(DPO):
    def on_before_optimizer_step(self, optimizer):
        self.gradient = torch.cat([p.grad.flatten() for p in self.parameters()])


def one_step(batch_size, packing=True, loss="dpo", **options):
    """The loss and the gradient of one optimiser step over all the pairs."""
    lm = Recording(tiny_model(), loss=loss)
    moved(lm.model)
    trainer = quiet_trainer(max_epochs=1, **options)
    trainer.fit(lm, module(PAIRS, tokenizer(), batch_size=batch_size, packing=packing))
    return float(trainer.callback_metrics["train_loss"]), lm.gradient


def assert_equals_trl(found, folder, loss="sigmoid"):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{k: [{"role": roles[k], "content": v}] for k, v in row.items()} for row in PAIRS]
    model = moved(tiny_model())
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        model,
        tiny_model(),
        trl.DPOConfig(str(folder), loss_type=[loss], **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
    )
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    errors = abs(found[0] / expected.item() - 1), relative_error(found[1], gradient)
    assert max(errors) < 1e-5, errors


@pytest.mark.parametrize(
    ("loss", "packing"), [("dpo", True), ("dpo", False), ("ipo", True), ("hinge", True)]
)
def test_loss_and_gradient_equal_trls_under_accumulation(loss, packing, tmp_path):
    found = one_step(3, packing, loss, accumulate_grad_batches=5)
    assert_equals_trl(found, tmp_path, "sigmoid" if loss == "dpo" else loss)


@pytest.mark.parametrize(
    ("kind", "settings", "shares"),
    [
        ("mistral", {"sliding_window": 12}, True),
        ("gpt2", {}, True),
        ("gemma2", {"head_dim": 8, "attn_implementation": "eager"}, False),
    ],
)
def test_a_prompt_that_is_run_once_gives_the_same_losses(kind, settings, shares):
    lm, widths = DPO(tiny_model(kind, **settings)), []
    padded, packed = (
        next(iter(module(PAIRS, packing=p).predict_dataloader()))[0] for p in (False, True)
    )
    lm.model.get_input_embeddings().register_forward_hook(
        lambda *call: widths.append(call[2].shape[1])
    )
    assert relative_error(lm.losses(padded).tokens, lm.losses(packed).tokens) < 1e-5
    assert (widths[-1] < packed["input_ids"].shape[1]) == shares


def scored_batches(lm, data, **options):
    """How many batches the reference scores in a fit."""
    with mock.patch.object(preference_lm, "_scored", side_effect=preference_lm._scored) as scored:
        quiet_trainer(max_steps=1, **options).fit(lm, data)
    return scored.call_count


def test_the_reference_is_scored_once_for_each_model_precision_and_data(tmp_path):
    def data(rows=PAIRS, **options):
        return module(rows, cache_dir=tmp_path, **options)

    assert scored_batches(DPO(tiny_model()), data()) == 1
    assert scored_batches(DPO(tiny_model(), beta=0.3), data(batch_size=3, packing=True)) == 0
    assert scored_batches(DPO(moved(tiny_model())), data()) == 1
    assert scored_batches(DPO(tiny_model(rms_norm_eps=0.1)), data()) == 1
    assert scored_batches(DPO(tiny_model()), data(), precision="bf16-mixed") == 1
    assert scored_batches(DPO(tiny_model()), data(PAIRS[1:])) == 1
    assert scored_batches(DPO(tiny_model()), data(max_length=30)) == 1


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_run_with_an_empty_cache_keeps_its_reference(tmp_path, lora_rank):
    tiny_model().save_pretrained(tmp_path / "base")

    def fit(cache, checkpoint=None, callbacks=()):
        torch.manual_seed(0)
        lm = DPO(tmp_path / "base", lr=0.01, lora_rank=lora_rank, output_dir=tmp_path / "out")
        data = module(PAIRS, batch_size=3, cache_dir=tmp_path / cache)
        options = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        quiet_trainer(max_epochs=1, **options).fit(lm, data, ckpt_path=checkpoint)
        return lm.state_dict()

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken, checkpoint = fit("first", callbacks=[saver]), tmp_path / "step=2.ckpt"
    torch.testing.assert_close(fit("second", checkpoint), unbroken, rtol=0, atol=0)

    data = module(PAIRS, val=PAIRS, cache_dir=tmp_path / "third")
    (found,) = quiet_trainer().validate(DPO.load_from_checkpoint(checkpoint), data, verbose=False)
    assert found["val_margin"] > 0.01
    moved(tiny_model()).save_pretrained(tmp_path / "base")
    with pytest.raises(DataError, match="began with other weights"):
        fit("first", checkpoint)


def test_held_out_accuracy_rises():
    rows = [pair(f"question {i}", f"number {i} four", f"number {i} two") for i in range(40)]
    rows += [pair(f"answer {i}", f"it is {i} four", f"it is {i} two") for i in range(40)]
    data = module(rows, val_split=0.25, shuffle=True, packing=True)
    lm = DPO(tiny_model("gpt2"), lr=0.003, sample_replies=0)  # It has dropout.
    trainer = quiet_trainer(max_epochs=2)
    (before,) = trainer.validate(lm, data, verbose=False)
    trainer.fit(lm, data)
    assert before["val_loss"] == pytest.approx(0.6931, abs=1e-3)
    assert trainer.callback_metrics["val_accuracy"] == 1 > before["val_accuracy"]
    batch = next(iter(data.train_dataloader()))
    assert lm.train().losses(batch).tokens.equal(lm.losses(batch).tokens)


def test_the_recipe_trains_and_predicts_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("base")
    usual_tokenizer().save_pretrained("base")
    (tmp_path / "pairs.json").write_text(json.dumps(PAIRS))
    given = "--model.model=base --model.beta=0.2 --model.lora_rank=2 --model.max_new_tokens=3"
    cpu = "--trainer.accelerator=cpu"
    run_recipe("dpo", "fit", *given.split(), "--data.data=pairs.json", cpu)
    assert run_recipe("dpo", "predict", cpu).lightning_module.beta == 0.2
    with open("predictions.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 11 and list(rows[0])[1:] == ["chosen_reward", "rejected_reward", "reply"]
