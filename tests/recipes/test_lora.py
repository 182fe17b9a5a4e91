"""New tokens, small checkpoints and saved adapters."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import DataError
from recipes import lora
from recipes.causal_lm import CausalLM
from recipes.pretrained import warn_of_other_tokenizer
from tests.released.make import run_recipe
from tests.text.support import CHATML, chat, make_tokenizer, module, tiny_model
from tests.training import quiet_trainer

peft = pytest.importorskip("peft")
ROWS = [chat("hello", "how are you"), chat("two plus two", "it is four")]


def save_base(folder, **settings):
    """A model whose tokenizer has neither a template nor its markers."""
    tokenizer, model = make_tokenizer(None, markers=()), tiny_model(**settings)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def logits(model):
    ids = torch.tensor([[332, 5, 333, 7]])
    return model.eval()(input_ids=ids).logits.detach()


@pytest.mark.parametrize(("lora_rank", "is_tied"), [(0, False), (8, False), (8, True)])
def test_a_base_model_learns_to_stop_with_new_tokens(tmp_path, lora_rank, is_tied):
    base, out = save_base(tmp_path / "base", tie_word_embeddings=is_tied), tmp_path / "out"
    lm = CausalLM(base, lora_rank=lora_rank, lr=0.02, output_dir=out)
    trainer = quiet_trainer(max_epochs=40)
    trainer.fit(lm, module(ROWS, base, chat_template="chatml"))
    tokenizer, model = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        ROWS[1]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer[:-1]) == "it is four"
    assert tokenizer.decode(answer[-1]) == "<|im_end|>"

    trainer.save_checkpoint(tmp_path / "a.ckpt")
    others = [model, CausalLM.load_from_checkpoint(tmp_path / "a.ckpt").model]
    again = [CausalLM(out), *([CausalLM(f"{out}-lora")] if lora_rank else [])]
    for other in again:  # The tokens are added once more, and must keep what they have learnt.
        data = module(ROWS, base, chat_template="chatml", val=ROWS)
        quiet_trainer().validate(other, data, verbose=False)
        others.append(other.model)
    if lora_rank:
        others.append(peft.AutoPeftModelForCausalLM.from_pretrained(f"{out}-lora"))
    for other in others:
        torch.testing.assert_close(logits(other), logits(lm.model), atol=1e-4, rtol=1e-4)


def test_a_new_token_starts_as_the_mean_of_its_pieces_and_a_stop_as_the_end_of_text(tmp_path):
    base = save_base(tmp_path)
    lm, data = (
        CausalLM(base, sample_replies=0),
        module(ROWS, base, chat_template="chatml", val=ROWS),
    )
    quiet_trainer().validate(lm, data, verbose=False)
    starts = data.added_token_pieces | {data.stop_token_ids[0]: [data.tokenizer.eos_token_id]}
    assert len(starts) == 2
    for weight in (lm.model.lm_head.weight, lm.model.get_input_embeddings().weight):
        for token, pieces in starts.items():
            assert weight[token].equal(weight[pieces].mean(0))


def test_a_tokenizer_that_gives_other_ids_than_the_models_own_is_pointed_out(tmp_path, recwarn):
    model = CausalLM(save_base(tmp_path / "base")).model
    tokenizer = make_tokenizer(None, markers=())
    warn_of_other_tokenizer(model, tokenizer)
    assert not [warning for warning in recwarn if "other ids" in str(warning.message)]
    tokenizer.add_tokens(["the end"])
    with pytest.warns(UserWarning, match="other ids"):
        warn_of_other_tokenizer(model, tokenizer)


def test_lora_trains_the_markers_only_of_a_model_that_does_not_stop_at_them():
    data = module(ROWS)
    for eos, expected in ((1, data.marker_token_ids), (data.stop_token_ids[0], [])):
        lm = CausalLM(tiny_model(eos_token_id=eos), lora_rank=2)
        quiet_trainer(max_steps=1).fit(lm, data)
        assert lora.trained_rows(lm.model) == expected


def test_a_lora_checkpoint_holds_only_what_is_trained_and_an_older_one_loads(tmp_path):
    data = module(ROWS, batch_size=1)
    stop = data.stop_token_ids[0]
    lm = CausalLM(tiny_model(eos_token_id=stop), lora_rank=2, lr=0.01)
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(lm, data)
    trainer.save_checkpoint(tmp_path / "new.ckpt")
    content = torch.load(tmp_path / "new.ckpt")
    assert all("lora_" in name for name in content["state_dict"])
    other = CausalLM(tiny_model(initializer_range=0.1), lora_rank=2)
    with pytest.raises(DataError, match="began with other weights"):
        quiet_trainer(max_steps=2).fit(other, data, ckpt_path=tmp_path / "new.ckpt")

    del content["language_model"]  # Version 0.1.0 saved all weights, and trained no embeddings.
    torch.save(content | {"state_dict": lm.state_dict()}, tmp_path / "old.ckpt")
    quiet_trainer(max_steps=2).fit(other, data, ckpt_path=tmp_path / "old.ckpt")
    assert other.model.lm_head.weight.equal(lm.model.lm_head.weight)


@pytest.mark.parametrize("option", ["model", "adapter"])
def test_the_recipe_goes_on_from_a_saved_adapter(tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    base = save_base("base")
    first = CausalLM(base, lora_rank=2, lr=0.01, output_dir="first")
    quiet_trainer(max_steps=2).fit(first, module(ROWS, base, chat_template=CHATML))
    (tmp_path / "a.csv").write_text("prompt,completion\nhello,four\n")
    given = f"--model.{option}=first-lora --data.data=a.csv --model.lr=0 --trainer.accelerator=cpu"
    second = run_recipe("chat_sft", "fit", *given.split()).lightning_module
    torch.testing.assert_close(logits(second.model), logits(first.model))
    assert sum(p.requires_grad for p in second.parameters()) == 2 * 14 + 2
    with pytest.raises(SystemExit, match="the run reads"):
        run_recipe("chat_sft", "fit", *given.split(), "--model.output_dir=first")
    with pytest.raises(DataError, match="leave out lora_rank"):
        CausalLM("first-lora", lora_rank=2)


def test_an_adapter_is_refused_on_other_weights_of_the_same_shape(tmp_path):
    base, out, adapter = save_base(tmp_path / "base"), tmp_path / "out", tmp_path / "out-lora"
    first = CausalLM(base, lora_rank=2, lr=0.01, output_dir=out)
    quiet_trainer(max_steps=2).fit(first, module(ROWS, base, chat_template="chatml"))
    with pytest.raises(DataError, match="trained on other weights"):
        CausalLM(out, adapter=adapter)  # The adapter is merged into this one already.
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    CausalLM(moved, adapter=adapter, dtype="bfloat16")
    (adapter / lora.BASE_FINGERPRINT).unlink()
    with pytest.warns(UserWarning, match="but is put on"):
        CausalLM(out, adapter=adapter)
