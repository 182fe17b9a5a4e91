"""Packed batches under transformers' flash attention, with its two CUDA kernels replaced."""

import pytest
import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils

from datamodules import TokenDataModule
from tests.text.support import module, numbered_chats, tiny_model, usual_tokenizer


def dense(q, k, v, softmax_scale=None, **_):
    heads_first = (x.transpose(-2, -3) for x in (q, k, v))
    options = {"is_causal": True, "scale": softmax_scale, "enable_gqa": True}
    return F.scaled_dot_product_attention(*heads_first, **options).transpose(-2, -3)


def by_sequence(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, softmax_scale=None, **_):
    lengths = cu_seqlens_q.diff().tolist()
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == max(lengths)
    pieces = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([dense(*piece, softmax_scale) for piece in pieces])


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash_attention_2"])
@pytest.mark.parametrize("kind", ["chats", "documents"])
def test_every_attention_keeps_the_sequences_of_several_rows_apart(kind, attention, monkeypatch):
    flash = modeling_flash_attention_utils
    kernels = (dense, by_sequence, None, flash._pad_input, flash._unpad_input)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    if kind == "chats":
        data = module(numbered_chats(12), packing=True, max_length=128, batch_size=3)
    else:
        texts = [f"question {i}" + " four" * i for i in range(20)]
        options = {"isolate_documents": True, "batch_size": 3, "val_split": 0}
        data = TokenDataModule(texts, 40, usual_tokenizer(), **options)
    batch, model = next(iter(data.train_dataloader())), tiny_model().requires_grad_(False)
    sequences = batch["input_ids"].flatten().split(batch["cu_seq_lens_q"].diff().tolist())
    assert len(sequences) == (batch["position_ids"] == 0).sum() > len(batch["input_ids"]) == 3
    alone = torch.cat([model(input_ids=ids[None]).logits[0] for ids in sequences])
    model.config._attn_implementation_internal = attention
    assert torch.allclose(model(**batch).logits.flatten(0, 1), alone, atol=1e-4)
