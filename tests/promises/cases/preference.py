import json

from datamodules import PreferenceDataModule
from tests.promises.case import Case
from tests.text.preference.support import numbered_pairs
from tests.text.support import sequences, usual_tokenizer


class Preference(Case):
    fills_without_loss = True

    def write(self, variant=0):
        rows = numbered_pairs(self.count, word=f"reply{variant}")
        (self.folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def make(self, **options):
        return PreferenceDataModule(self.folder / "pairs.jsonl", usual_tokenizer(), **options)

    def ids(self, batch):
        chats = [tuple(ids.tolist()) for ids, _ in sequences(batch)]
        return list(zip(chats[: len(chats) // 2], chats[len(chats) // 2 :], strict=True))

    def size(self, batch):
        return len(batch["input_ids"]) // 2
