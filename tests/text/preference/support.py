"""Small sets of pairs, and ways to look at them."""

from datamodules import PreferenceDataModule
from datamodules.text.viewer import loss_runs
from tests.text.support import sequences, usual_tokenizer


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def numbered_pairs(count, word="reply"):
    """Distinct pairs of many lengths."""
    return [
        pair(f"question {i}", f"{word} {i}" + " four" * (i * 7 % 11), "no" + " two" * (i * 5 % 19))
        for i in range(count)
    ]


def module(data, tokenizer=None, **options):
    options = {"val_split": 0, "shuffle": False} | options
    return PreferenceDataModule(data, tokenizer or usual_tokenizer(), **options)


def shown(data):
    """The chats of the first training batch, with «» around what has loss."""
    texts = []
    for ids, labels in sequences(next(iter(data.train_dataloader()))):
        runs = loss_runs(data.tokenizer, ids.numpy(), (labels != -100).numpy())
        texts.append("".join(f"«{text}»" if trained else text for text, trained in runs))
    return texts


def dropped(data):
    return {issue.item: issue.issue for issue in data.report.dropped}
