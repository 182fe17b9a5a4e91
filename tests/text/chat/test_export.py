"""Other trainers get our tokens and masks."""

import pytest
import torch

from tests.text.support import module, numbered_chats, sequences, tiny_model, usual_tokenizer

pytest.importorskip("datasets")


def test_the_dataset_has_the_samples_of_the_batches():
    data = module(numbered_chats(20), val_split=0.2, packing=True, max_length=128)
    padded = module(numbered_chats(20), val_split=0.2, max_length=128)
    for split, loader in (("train", padded.train_dataloader()), ("val", padded.val_dataloader())):
        pairs = [pair for batch in loader for pair in sequences(batch)]
        expected = [(ids.tolist(), labels.tolist()) for ids, labels in pairs]
        found = [(row["input_ids"], row["labels"]) for row in data.to_dataset(split)]
        assert sorted(found) == sorted(expected)


def test_weights_shape_the_dataset_and_the_summary_gives_each_share():
    data = module([numbered_chats(30), numbered_chats(10, "two")], weights=[1, 3])
    tokens = [0, 0]
    for row in data.to_dataset():
        is_second = "two" in usual_tokenizer().decode(row["input_ids"])
        tokens[is_second] += sum(label != -100 for label in row["labels"])
    share = float(data.summary().rpartition("source 2 ")[2].partition("%")[0])
    assert share == pytest.approx(100 * tokens[1] / sum(tokens), abs=3) and share > 65


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_other_trainers_have_our_loss(library, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    data, model = module(numbered_chats(4)), tiny_model()
    tokenizer = type(usual_tokenizer())(
        tokenizer_object=data.tokenizer.backend_tokenizer, eos_token="<|im_end|>", pad_token="<s>"
    )
    expected = model(**next(iter(data.train_dataloader()))).loss.item()
    options = {"output_dir": tmp_path, "max_steps": 1, "use_cpu": True, "save_strategy": "no"}
    if library == "trl":
        trl = pytest.importorskip("trl")
        config = trl.SFTConfig(max_length=None, bf16=False, **options)
        trainer = trl.SFTTrainer(
            model, config, train_dataset=data.to_dataset(), processing_class=tokenizer
        )
    else:
        collator = DataCollatorForSeq2Seq(tokenizer)
        trainer = Trainer(model, TrainingArguments(**options), collator, data.to_dataset())
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_an_accelerate_loop_has_the_gradient_of_one_large_batch():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    data = module(numbered_chats(4), batch_size=2, accumulate=2, device=accelerator.device)
    model, reference = accelerator.prepare(tiny_model()), tiny_model()
    for batch in data.train_dataloader():
        accelerator.backward(model(**batch).loss)
    reference(**next(iter(module(numbered_chats(4)).train_dataloader()))).loss.backward()
    torch.testing.assert_close(model.lm_head.weight.grad, reference.lm_head.weight.grad)
