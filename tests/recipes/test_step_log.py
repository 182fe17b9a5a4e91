"""What the language-model recipe logs and generates."""

import json

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from datamodules import TokenDataModule
from recipes.causal_lm import CausalLM
from tests.text.support import chat, module, numbered_chats, tiny_model, usual_tokenizer
from tests.training import quiet_trainer


@pytest.mark.parametrize("packing", [False, True])
def test_a_step_logs_the_figures_of_one_large_batch(packing):
    rows, model = numbered_chats(10), tiny_model()
    for _ in range(5):  # Some tokens must be right.
        batch = next(iter(module(rows, batch_size=10).train_dataloader()))
        model.zero_grad()
        output = model(**batch)
        output.loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        before = {name: value.clone() for name, value in model.state_dict().items()}
        torch.optim.SGD(model.parameters(), 0.1).step()
    model.load_state_dict(before)
    model.zero_grad()
    labels = batch["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(2) == labels).sum() / (labels != -100).sum()

    trainer = quiet_trainer(max_epochs=1, accumulate_grad_batches=5, gradient_clip_val=0.01)
    data = module(rows, batch_size=2, packing=packing, max_length=90)
    trainer.fit(CausalLM(model, lr=0.003), data)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert logged.pop("tokens_per_second") > 0 < accuracy
    expected = {"train_loss": output.loss.item(), "train_token_accuracy": float(accuracy)}
    expected |= {
        "lr": 0.003,
        "grad_norm": float(norm),
        "tokens": int(batch["attention_mask"].sum()),
    }
    assert logged == pytest.approx(expected, rel=1e-4)


def test_replies_are_logged_and_predicted_and_leave_the_training_as_it_was(tmp_path):
    rows = [chat("hello", "how are you"), chat("two", "no", "two plus two", "it is four")]

    def fit(**options):
        lm = CausalLM(tiny_model("gpt2"), lr=0.02, **options)  # It has dropout.
        logger = CSVLogger(tmp_path, version=0)
        trainer = quiet_trainer(max_epochs=60, check_val_every_n_epoch=30, logger=logger)
        trainer.fit(lm, module(rows, val=rows, packing=True))
        return lm

    silent, lm = fit(sample_replies=0), fit()
    torch.testing.assert_close(lm.state_dict(), silent.state_dict(), rtol=0, atol=0)
    lines = (tmp_path / "lightning_logs/version_0/replies.jsonl").read_text().splitlines()
    logged = [json.loads(line) for line in lines]
    assert [line["step"] for line in logged] == [30, 30, 60, 60]
    assert [line["reply"] for line in logged[2:]] == ["how are you", "it is four"]
    assert logged[-1]["prompt"].endswith("two plus two<|im_end|>\n<|im_start|>assistant\n")
    (predicted,) = quiet_trainer().predict(lm, module(rows))
    assert predicted["reply"] == ["how are you", "it is four"]


def test_each_window_of_tokens_gets_one_continuation():
    texts = [f"question {i}" for i in range(9)]
    data = TokenDataModule(texts, 8, usual_tokenizer(), isolate_documents=True)
    (predicted,) = quiet_trainer().predict(CausalLM(tiny_model(), max_new_tokens=2), data)
    assert len(predicted["reply"]) == len(predicted["index"]) > 1
