"""CausalLM: exact losses, packed attention, and a saved model that loads and stops."""

import copy
import json
import math

import pandas as pd
import pytest
import torch
from lightning import Callback
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import ChatSFTDataModule, DataError
from recipes import chat_sft, packed_attention, token_loss
from recipes.causal_lm import CausalLM
from recipes.pretrained import prompt_of
from recipes.token_loss import split_sequences
from tests.text.support import (
    CHATML,
    chat,
    make_tokenizer,
    module,
    numbered_chats,
    sequences,
    tiny_model,
    usual_tokenizer,
)
from tests.training import quiet_trainer

SMALL_QWEN3_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def a_batch(device="cpu", **options):
    data = module(numbered_chats(14), max_length=160, batch_size=16, **options)
    batch = next(iter(data.train_dataloader()))
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


def separate_losses(model, batch):
    """Each token's loss, from the model's own forward pass on each chat alone."""
    losses = []
    for ids, labels in sequences(batch):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        each = torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")
        losses.append(each[labels[1:] != -100])
    return torch.cat(losses)


def gradient(loss, model):
    found = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return torch.cat([g.flatten() for g in found])


def relative_error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "settings", "is_fast"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 12}, True),
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, True),
        ("gemma2", {"head_dim": 8, "sliding_window": 12, "attn_implementation": "eager"}, False),
    ],
)
def test_packed_losses_and_gradients_equal_separate_ones(device, kind, settings, is_fast):
    model = tiny_model(kind, **settings).to(device)
    reference, batch = copy.deepcopy(model), a_batch(device, packing=True)
    losses = CausalLM(model, gradient_checkpointing=kind == "llama").losses(batch).tokens
    expected = separate_losses(reference, batch)
    assert (model.config._attn_implementation == packed_attention.NAME) == is_fast
    assert relative_error(losses, expected) < 1e-5
    assert relative_error(gradient(losses.sum(), model), gradient(expected.sum(), reference)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 12})])
def test_in_mixed_precision_packing_adds_only_rounding(device, kind, settings, monkeypatch):
    model = tiny_model(kind, hidden_size=128, initializer_range=0.08, **settings).to(device)
    reference, batch = copy.deepcopy(model), a_batch(device, packing=True)
    with torch.autocast(device, torch.bfloat16):
        lm = CausalLM(model)
        lm.losses(batch)
        if device == "cuda":  # Once the model is checked, the flash kernel must serve.
            monkeypatch.setattr(packed_attention, "_one_by_one", None)
        losses = lm.losses(batch).tokens
    expected = separate_losses(reference, batch)
    assert model.config._attn_implementation == packed_attention.NAME
    assert relative_error(losses, expected) < 0.01
    assert relative_error(gradient(losses.sum(), model), gradient(expected.sum(), reference)) < 0.05


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bloom", {}), ("mamba", {}), ("qwen3_next", SMALL_QWEN3_NEXT)],
)
def test_a_model_that_mixes_packed_chats_is_refused_but_trains_padded(kind, settings):
    model = tiny_model(kind, **settings)
    with pytest.raises(DataError, match="packing=False"):
        CausalLM(model).losses(a_batch(packing=True))
    losses = CausalLM(model).losses(a_batch()).tokens
    assert relative_error(losses, separate_losses(model, a_batch())) < 1e-5


@pytest.mark.parametrize("packing", [False, True])
def test_a_mixture_of_experts_is_trained_with_its_balancing_loss(packing):
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, batch = tiny_model("mixtral", **experts), a_batch(packing=packing)
    reference = copy.deepcopy(model)
    lm, expected = CausalLM(model), reference(**batch).loss
    lm.log = lambda *_, **__: None
    loss = lm.training_step(batch, 0)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(loss, model), gradient(expected, reference)) < 1e-4


def test_train_loss_is_that_of_the_whole_window():
    def logged(batch_size, accumulate):
        losses = {}

        class Record(Callback):
            def on_train_batch_end(self, trainer, *_):
                losses.setdefault(
                    trainer.global_step, float(trainer.callback_metrics["train_loss"])
                )

        data = module(numbered_chats(16), batch_size=batch_size, shuffle=True)
        options = {"max_epochs": 1, "accumulate_grad_batches": accumulate, "callbacks": [Record()]}
        quiet_trainer(**options).fit(PlainDescent(tiny_model()), data)
        return [losses[1], losses[2]]

    assert logged(2, 6) == pytest.approx(logged(12, 1), rel=1e-5)


@pytest.mark.parametrize("options", [{"lora_alpha": 8}, {"config": {"n_layer": 1}}])
def test_an_option_that_could_not_act_is_refused(options):
    with pytest.raises(DataError, match=next(iter(options))):
        CausalLM(tiny_model(), **options)


def test_logits_in_pieces_give_the_same_gradient(monkeypatch):
    lm = CausalLM(tiny_model())
    whole = gradient(lm.losses(a_batch()).tokens.sum(), lm)
    monkeypatch.setattr(token_loss, "_MOST_FLOAT_LOGITS", 50_000)
    assert relative_error(gradient(lm.losses(a_batch()).tokens.sum(), lm), whole) < 1e-6


@pytest.mark.parametrize("step", ["validation_step", "test_step"])
def test_a_batch_is_evaluated_without_a_trainer(step):
    with torch.no_grad():
        getattr(lm := CausalLM(tiny_model()), step)(a_batch(), 0)
    assert lm._evaluation_sums["count"] > 0


def test_a_token_beyond_the_vocabulary_is_an_error():
    batch = {"input_ids": torch.tensor([[1, 9999]]), "labels": torch.tensor([[1, 9999]])}
    with pytest.raises(DataError, match="token id 9,999"):
        CausalLM(tiny_model()).losses(batch)


@pytest.mark.parametrize("packing", [False, True])
def test_validation_weighs_every_token_alike(packing):
    model, rows = tiny_model(), numbered_chats(14)
    expected = separate_losses(model, a_batch()).mean().item()
    data = module(rows[:1], val=rows, batch_size=3, packing=packing, max_length=80)
    (found,) = quiet_trainer().validate(CausalLM(model), data, verbose=False)
    assert found["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert found["val_perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


class PlainDescent(CausalLM):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def weight_change(batch_size, **options):
    """An epoch of 16 chats. In steps of 12, the last is short."""
    lm = PlainDescent(tiny_model())
    before = torch.nn.utils.parameters_to_vector(lm.parameters()).detach()
    data = module(numbered_chats(16), batch_size=batch_size, shuffle=True)
    quiet_trainer(max_epochs=1, **options).fit(lm, data)
    return torch.nn.utils.parameters_to_vector(lm.parameters()).detach() - before


def test_accumulating_in_a_trainer_moves_the_weights_as_large_batches_do():
    assert relative_error(weight_change(2, accumulate_grad_batches=6), weight_change(12)) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_saved_folder_loads_answers_and_stops(tmp_path, device, lora_rank):
    if lora_rank:
        pytest.importorskip("peft")
    rows = [chat("hello", "how are you"), chat("two plus two", "it is four")]
    data = module(rows, make_tokenizer(None, eos_token="<s>"), chat_template=CHATML, packing=True)
    lm = CausalLM(tiny_model(), lora_rank=lora_rank, lr=0.02, output_dir=tmp_path / "out")
    options = {
        "accelerator": device,
        "devices": 1,
        "precision": "bf16-mixed",
        "gradient_clip_val": 1,
    }
    quiet_trainer(max_epochs=50, **options).fit(lm, data)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(
        rows[1]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "it is four<|im_end|>"
    assert tokenizer.eos_token == "<|im_end|>"
    assert (tmp_path / "out-lora" / "adapter_config.json").exists() == bool(lora_rank)


def test_a_config_gives_random_weights(tmp_path):
    trained = tiny_model()
    trained.save_pretrained(tmp_path)
    assert CausalLM(tmp_path).model.lm_head.weight.equal(trained.lm_head.weight)
    fresh = CausalLM(tmp_path, from_config=True, config={"num_hidden_layers": 1}).model
    assert len(fresh.model.layers) == 1 and not fresh.lm_head.weight.equal(trained.lm_head.weight)
    sizes = {
        "n_embd": 8,
        "n_head": 2,
        "n_layer": 1,
        "vocab_size": 9,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    assert CausalLM(config={"model_type": "gpt2", **sizes}).model.lm_head.weight.shape == (9, 8)
    with pytest.raises(DataError, match="num_layers"):
        CausalLM(tmp_path, config={"num_layers": 1})


def test_the_recipe_trains_saves_and_predicts_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("base")
    usual_tokenizer().save_pretrained("base")
    (tmp_path / "a.json").write_text(json.dumps(numbered_chats(30)))

    def command(*args):
        return chat_sft.ChatCLI(CausalLM, ChatSFTDataModule, chat_sft.__file__, args)

    given = ["--model.model=base", "--data.data=a.json", "--data.max_length=96"]
    cli = command("fit", *given, "--effective_batch_size=8", "--trainer.accelerator=cpu")
    assert cli.datamodule.packing and cli.trainer.accumulate_grad_batches == 2
    assert AutoTokenizer.from_pretrained("lightning_logs/version_0/model").chat_template == CHATML
    command("predict", "--model.max_new_tokens=2", "--trainer.accelerator=cpu")
    predictions = pd.read_csv("predictions.csv")
    assert len(predictions) == 30 and list(predictions) == ["item", "loss", "tokens", "reply"]
    (tmp_path / "new.csv").write_text("prompt\nhello\nfour\nhello\n")
    command(
        "predict", "--data.predict=new.csv", "--model.max_new_tokens=2", "--trainer.accelerator=cpu"
    )
    assert list(pd.read_csv("predictions.csv")["item"]) == ["new.csv:2", "new.csv:3", "new.csv:4"]
    command("inspect", *given, "--data.predict=new.csv")
    assert "with loss" in capsys.readouterr().out


def test_prompts_to_predict_on_end_where_the_template_asks_for_a_reply():
    question = [{"role": "user", "content": "hello"}]
    longer = [*question, {"role": "assistant", "content": "four"}, *question]
    rows = [{"prompt": "hello"}, {"prompt": "hello", "completion": ""}, {"messages": longer}]
    data = module(numbered_chats(4), predict=rows)
    batch, _ = next(iter(data.predict_dataloader()))
    prompts = [data.tokenizer.decode(prompt_of(*one)) for one in split_sequences(batch)]
    assert prompts == [
        data.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        for turns in (question, question, longer)
    ]
    assert len(data.parts["train"].rows) == 4 and all(i.split == "train" for i in data.report)
    with pytest.raises(DataError, match="as predict="):
        module([{"prompt": "hello"}]).prepare_data()


def test_torch_still_has_the_private_test_for_a_cpu_with_bfloat16():
    assert torch.cpu._is_avx512_bf16_supported() in (True, False)


@pytest.mark.parametrize("packing", [False, True])
def test_a_chat_longer_than_the_table_of_positions_is_a_clear_error(packing):
    batch = a_batch(packing=packing)
    with pytest.raises(DataError, match="the model has 16 positions.*max_length"):
        CausalLM(tiny_model("gpt2", n_positions=16)).losses(batch)
    assert len(CausalLM(tiny_model(max_position_embeddings=16)).losses(batch).tokens)
