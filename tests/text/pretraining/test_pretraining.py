import json
import sys

import numpy as np
import pytest
import torch

from datamodules import DataError, TokenDataModule
from recipes import pretrain
from recipes.causal_lm import CausalLM
from tests.text.pretraining.conftest import TEXT
from tests.text.pretraining.reading import in_order, tiny_llama
from tests.training import quiet_trainer


def test_isolated_documents_have_the_loss_that_they_have_alone():
    torch.manual_seed(0)
    model = CausalLM(config=tiny_llama() | {"initializer_range": 0.5}).model
    documents = [[5, 6, 7, 0], [8, 9, 0], [3, 4, 5, 6, 0]]
    data = in_order(np.concatenate(documents), 16, isolate_documents=True, eos_token_id=0)
    (batch,) = data.train_dataloader()
    alone = [torch.tensor([ids]) for ids in documents]
    summed = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    torch.testing.assert_close(model(**batch).loss, summed / 9)


def test_the_models_vocabulary_is_checked_before_the_first_step():
    with pytest.raises(DataError, match="token 63 .* is 63, but the vocabulary has 50"):
        quiet_trainer(max_steps=1).fit(CausalLM(config=tiny_llama(50)), in_order(np.arange(64)))


def test_a_smaller_judge_beside_the_model_does_not_limit_the_ids():
    module = CausalLM(config=tiny_llama(64))
    module.judge = CausalLM(config=tiny_llama(50)).model
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(module, in_order(np.arange(64)))
    assert trainer.global_step == 1


def test_the_recipe_learns_from_a_config_and_goes_on_from_its_own_output(
    tokenizer, tmp_path, monkeypatch
):
    def run(*arguments):
        common = ["--data.data=corpus.txt", "--data.seq_len=32", "--trainer.accelerator=cpu"]
        monkeypatch.setattr(sys, "argv", ["pretrain.py", *arguments, *common])
        cli = pretrain.ChatCLI(CausalLM, TokenDataModule, pretrain.__file__)
        return float(cli.trainer.callback_metrics["val_loss"])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(TEXT * 250)
    tokenizer.save_pretrained("tokenizer")
    fresh = ["--model.model=null", f"--model.config={json.dumps(tiny_llama())}", "--model.lr=0.02"]
    loss = run("fit", *fresh, "--data.tokenizer=tokenizer", "--model.output_dir=out")
    assert loss < 2 < np.log(len(tokenizer))
    assert run("validate", "--model.model=out") == pytest.approx(loss, rel=1e-4)
