import json

from datamodules import ChatSFTDataModule
from tests.promises.case import Case
from tests.text.support import numbered_chats, sequences, usual_tokenizer


class Chat(Case):
    fills_without_loss = True

    def write(self, variant=0):
        rows = numbered_chats(self.count, word=f"reply{variant}")
        (self.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def make(self, **options):
        return ChatSFTDataModule(self.folder / "chats.jsonl", usual_tokenizer(), **options)

    def ids(self, batch):
        return [tuple(ids.tolist()) for ids, _ in sequences(batch)]
