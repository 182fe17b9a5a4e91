import torch

from datamodules import TokenDataModule


def in_order(data, seq_len=8, tokenizer=None, **options):
    options = {"val_split": 0, "shuffle": False, **options}
    return TokenDataModule(data, seq_len, tokenizer, **options)


def stream_of(loader):
    """The tokens of an epoch, without padding."""
    return torch.cat([b["input_ids"][b["attention_mask"] == 1] for b in loader]).tolist()


def read(data, seq_len=8, tokenizer=None, **options):
    return stream_of(in_order(data, seq_len, tokenizer, **options).train_dataloader())


def tiny_llama(vocab_size=300):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return {"model_type": "llama", "vocab_size": vocab_size, "num_hidden_layers": 1, **sizes}
