"""Trains a language model on the replies in chats. It downloads a tokenizer of a few megabytes."""

import lightning as L
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from datamodules import ChatSFTDataModule
from recipes import sample_data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ChatModel(L.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss  # Only the tokens of the replies count.
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    chats = sample_data.chats("chats.jsonl")  # Put the path of your own file here.
    dm = ChatSFTDataModule(chats, MODEL, batch_size=4, val_split=0)

    # A tiny untrained model keeps this quick. To fine-tune the real one, use
    # AutoModelForCausalLM.from_pretrained(MODEL).train() and a learning rate near 2e-5.
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(dm.tokenizer), num_hidden_layers=1, **sizes)
    model = LlamaForCausalLM(config)

    trainer = L.Trainer(max_steps=5, log_every_n_steps=1)
    trainer.fit(ChatModel(model), dm)
    print(dm.report)
    print(f"Training loss: {trainer.callback_metrics['train_loss']:.2f}")
