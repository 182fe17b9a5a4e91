"""Trains on a CSV file in a plain PyTorch loop, with no Trainer."""

import torch

from datamodules import MemmapDataModule
from recipes import sample_data

if __name__ == "__main__":
    table = sample_data.table("customers.csv")  # Put the path of your own file here.
    dm = MemmapDataModule(
        table, labels="churned", normalize="standard", fill="median", batch_size=32, seed=0
    )
    print("Inputs:", ", ".join(dm.feature_names))

    torch.manual_seed(0)
    model = torch.nn.Linear(len(dm.feature_names), dm.num_classes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    train_loader = dm.train_dataloader()  # Each pass over it is a new epoch, in a new order.
    for _ in range(5):
        for x, y in train_loader:
            loss = torch.nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    is_right = torch.cat([model(x).argmax(1) == y for x, y in dm.val_dataloader()])
    print(f"Validation accuracy: {is_right.float().mean():.0%}")
