import numpy as np

from datamodules import TokenDataModule
from tests.promises.case import Case

SEQ_LEN = 8


class TokenFiles(Case):
    fills_without_loss = True

    def write(self, variant=0):
        ids = np.random.default_rng(variant).permutation(1000)[: self.count * SEQ_LEN - 3] + 1
        ids[5::11] = 0
        for number, shard in enumerate(np.array_split(ids.astype(np.uint16), 3)):
            shard.tofile(self.folder / f"{number}.bin")

    def make(self, **options):
        options = {"isolate_documents": True, "eos_token_id": 0, **options}
        return TokenDataModule(self.folder, SEQ_LEN, **options)

    def ids(self, batch):
        real = (batch["labels"] != -100).any(1)
        return [row.numpy().tobytes() for row in batch["input_ids"][real].cpu()]
