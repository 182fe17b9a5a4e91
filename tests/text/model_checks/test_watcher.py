"""The user's own LightningModule is refused when it would train wrongly, and only then."""

from unittest import mock

import lightning as L
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from datamodules import DataError, TokenDataModule
from datamodules.text.model_checks import watcher
from datamodules.text.model_checks.probing import keeps_sequences_apart
from tests.text.support import module, numbered_chats, sequences, tiny_model, usual_tokenizer
from tests.training import quiet_trainer

NEW_LFM2 = {"layer_types": ["conv", "full_attention"], "initializer_range": 0.02}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}


def whole_batch(model, batch):
    return model(**batch).loss


class Own(L.LightningModule):
    def __init__(self, model, loss=whole_batch):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def chats(packing=True):
    rows = numbered_chats(24)
    return module(rows, test=rows[:6], packing=packing, max_length=128, batch_size=2)


def fit(lm, data=None, **options):
    trainer = quiet_trainer(max_steps=2, **options)
    trainer.fit(lm, data or chats())
    return trainer


def assert_refused(lm, reason, data=None, **options):
    before = parameters_to_vector(lm.parameters()).clone()
    with pytest.raises(DataError, match=reason):
        fit(lm, data, **options)
    assert parameters_to_vector(lm.parameters()).equal(before)
    assert not any(inner._forward_pre_hooks or inner._forward_hooks for inner in lm.modules())


@pytest.mark.parametrize(
    ("kind", "settings", "precision"),
    [
        ("bloom", {}, "32-true"),
        ("mamba", {}, "32-true"),
        ("lfm2", NEW_LFM2, "bf16-mixed"),
        ("lfm2", NEW_LFM2 | {"hidden_size": 16}, "bf16-mixed"),
    ],
)
def test_a_model_that_mixes_packed_chats_is_refused_but_trains_padded(kind, settings, precision):
    lm = Own(tiny_model(kind, **settings))
    assert_refused(lm, f"{kind} model does not keep.*packing=False", precision=precision)
    assert fit(lm, chats(packing=False), precision=precision).global_step == 2


def test_isolated_documents_and_evaluation_are_checked_too():
    texts = [f"question {i}" for i in range(40)]
    data = TokenDataModule(texts, 32, usual_tokenizer(), isolate_documents=True, val_split=0)
    assert_refused(Own(tiny_model("bloom")), "isolate_documents=False", data)
    with pytest.raises(DataError, match="does not keep"):
        quiet_trainer().test(Own(tiny_model("bloom")), chats())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_in_a_mixture_of_experts_is_no_leak_but_a_faint_convolution_is(dtype):
    assert keeps_sequences_apart(tiny_model("mixtral", num_hidden_layers=4).to(dtype))
    assert not keeps_sequences_apart(tiny_model("lfm2", **NEW_LFM2).to(dtype))


def only(*names):
    return lambda model, batch: model(**{name: batch[name] for name in names}).loss


def with_mask(model, batch):
    return model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss


@pytest.mark.parametrize(
    "loss", [only("input_ids", "labels"), only("input_ids", "labels", "position_ids"), with_mask]
)
def test_a_sound_model_that_is_called_so_that_it_leaks_is_refused(loss):
    assert_refused(Own(tiny_model(), loss), "As the module calls it.*no attention_mask")


def test_models_that_see_their_labels_are_refused_unless_the_module_hides_them():
    size = {"vocab_size": len(usual_tokenizer())}
    t5 = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, **size)
    assert_refused(Own(transformers.T5ForConditionalGeneration(t5)), "causal", chats(False))
    size |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(hidden_size=8, **size))
    texts = [f"question {i}" for i in range(40)]
    assert_refused(Own(bert), "causal", TokenDataModule(texts, 32, usual_tokenizer(), val_split=0))

    def masked(model, batch):
        ids, labels = batch["input_ids"], batch["labels"]
        return model(input_ids=ids.masked_fill(labels != -100, 0), labels=labels).loss

    assert fit(Own(bert, masked), chats(packing=False)).global_step == 2


@pytest.mark.parametrize("on_epoch", [False, True])
def test_the_logged_loss_is_the_loss_per_token_under_accumulation(tmp_path, on_epoch):
    true_losses, returned = [], []

    class Logging(Own):
        def training_step(self, batch, batch_idx):
            loss = self.model(**batch).loss
            tokens = (batch["labels"] != -100).sum()
            true_losses.append(loss.item() * batch["num_items_in_batch"] / tokens.item())
            returned.append(loss.item())
            self.log("train_loss", loss, prog_bar=True, on_epoch=on_epoch, batch_size=1)
            self.log("doubled", 2 * loss)
            return loss

    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1, "accumulate_grad_batches": 4}
    trainer = fit(Logging(tiny_model()), chats(packing=False), **options)
    name = "train_loss_step" if on_epoch else "train_loss"
    logged = pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv").dropna(subset=name)
    assert returned[3::4] != pytest.approx(true_losses[3::4], rel=0.1)
    assert logged[name].tolist() == pytest.approx(true_losses[3::4], rel=1e-5)
    assert trainer.progress_bar_metrics[name] == pytest.approx(true_losses[-1], rel=1e-5)
    assert logged["doubled"].tolist() == pytest.approx([2 * loss for loss in returned[3::4]])


def test_wrapped_and_compiled_models_are_seen():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2)
    assert_refused(Own(peft.get_peft_model(tiny_model("bloom"), config)), "bloom")
    assert_refused(Own(torch.compile(tiny_model("bloom"), backend="eager")), "bloom")


def test_a_sound_model_may_be_compiled_as_one_graph():
    model = tiny_model(num_hidden_layers=1)
    lm = Own(torch.compile(model, backend="eager", fullgraph=True, dynamic=True))
    assert fit(lm, chats(packing=False), accumulate_grad_batches=2).global_step == 2


def test_gradient_checkpointing_turns_the_cache_off_by_itself():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    assert fit(Own(model, only("input_ids", "labels", "position_ids"))).global_step == 2


def unpacked(model, batch):
    ids, labels = zip(*sequences(batch), strict=True)
    padded = pad_sequence(ids, True), pad_sequence(labels, True, -100)
    return model(padded[0], labels=padded[1], num_items_in_batch=batch["num_items_in_batch"]).loss


def test_a_module_that_unpacks_the_rows_or_holds_an_idle_model_is_not_refused():
    assert fit(Own(tiny_model("bloom"), unpacked)).global_step == 2
    lm = Own(tiny_model())
    lm.judge = tiny_model("bloom")
    assert fit(lm).global_step == 2


def from_logits(model, batch):
    logits = model(**batch).logits[:, :-1].flatten(0, 1)
    summed = F.cross_entropy(logits, batch["labels"][:, 1:].flatten(), reduction="sum")
    return summed / batch["num_items_in_batch"]


def rescaled(model, batch):
    tokens = (batch["labels"][:, 1:] != -100).sum()
    return model(**batch).loss * tokens / batch["num_items_in_batch"]


def test_a_loss_that_ignores_the_divisor_is_refused_only_where_it_gives_a_wrong_gradient():
    model = tiny_model("bart", **BART)
    assert_refused(
        Own(model), "ignores num_items_in_batch", chats(False), accumulate_grad_batches=3
    )
    assert fit(Own(model), chats(False)).global_step == 2
    for loss in (from_logits, rescaled):
        assert fit(Own(model, loss), chats(False), accumulate_grad_batches=3).global_step == 2


def test_a_module_that_holds_back_the_divisor_is_told():
    lm = Own(tiny_model(), only("input_ids", "labels", "attention_mask"))
    with pytest.warns(UserWarning, match="does not get the batch's num_items_in_batch"):
        fit(lm, chats(False), accumulate_grad_batches=3)


def trained_weights(lm, is_checked, **options):
    """After two accumulated steps with dropout."""
    torch.manual_seed(0)
    trainer = quiet_trainer(max_steps=2, accumulate_grad_batches=2, **options)
    if is_checked:
        trainer.fit(lm, chats())
    else:
        with mock.patch.object(watcher.ModelWatcher, "_start"):
            trainer.fit(lm, chats())
    assert not any(isinstance(callback, watcher.ModelWatcher) for callback in trainer.callbacks)
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in lm.parameters()]
    return parameters_to_vector([*weights, lm.model.calls.float()])


def counting_model():
    """It has dropout, and draws a random number and changes a buffer in every call."""

    def count(model, _):
        model.calls += 1 + torch.rand(1)

    model = tiny_model(attention_dropout=0.3)
    model.register_buffer("calls", torch.zeros(1))
    model.register_forward_pre_hook(count)
    return model


def test_the_check_changes_neither_weights_nor_buffers_nor_random_draws():
    assert trained_weights(Own(counting_model()), True).equal(
        trained_weights(Own(counting_model()), False)
    )


class Sharded(Own):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for inner in (*self.model.base_model.children(), self.model):
            for layer in inner if isinstance(inner, torch.nn.ModuleList) else ():
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def check_under_ddp_and_fsdp2():
    """The sharding test calls it on each of its two ranks, which are slow to start."""
    for kind, strategy in ((Own, lambda: "ddp"), (Sharded, lambda: ModelParallelStrategy(2, 1))):
        checked, unchecked = (
            trained_weights(kind(counting_model()), is_checked, devices=2, strategy=strategy())
            for is_checked in (True, False)
        )
        assert checked.equal(unchecked)
        with pytest.raises(DataError, match="does not keep"):
            fit(kind(tiny_model("bloom")), devices=2, strategy=strategy())
