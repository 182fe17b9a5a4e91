"""Makes several samples of a chat whose template removes text from its earlier replies.

Qwen3 drops a reply's thoughts once a user's turn follows. The chat up to that reply still has them,
in just the context in which the model would write them:

    user 1, «thought 1, reply 1»
    user 1, reply 1, user 2, «thought 2, reply 2»

Replies share a sample as long as the later ones leave the text before them as it was.
"""

from collections.abc import Callable, Iterator

from datamodules.text.chat.formats.chat import BadChat, Chat
from datamodules.text.chat.templates.formatter import Formatted, TrainOn

Format = Callable[[Chat], Formatted]


def samples_of(chat: Chat, format: Format, train_on: TrainOn, longest: int) -> list[Formatted]:
    """Samples in which each reply has loss once. It is the whole chat unless others keep more.

    A reply that starts after `longest` characters is beyond `max_length`. The rest of the chat is
    then one sample, so that the work stays bounded.
    """
    whole = format(chat)
    if not whole.removed:
        return [whole]
    openings = list(_openings(chat, whole, format, train_on, longest))
    if not openings or len(openings[-1].replies) < len(whole.replies):
        openings.append(whole)
    elif train_on == "all" and openings[-1] is not whole:
        openings.append(whole)  # The turns after the last reply have loss too.
    samples, done = [], 0
    for opening, longer in zip(openings, [*openings[1:], None], strict=True):
        if longer is None or not _continues(opening, longer):
            samples.append(_after(opening, done))
            done = len(opening.replies)
    if sum(len(sample.removed) for sample in samples) >= len(whole.removed):
        return [whole]
    remarks = (*whole.remarks, "several samples") if len(samples) > 1 else whole.remarks
    return [samples[0]._replace(remarks=remarks), *samples[1:]]


def _openings(
    chat: Chat, whole: Formatted, format: Format, train_on: TrainOn, longest: int
) -> Iterator[Formatted]:
    """The chat up to each reply that has loss."""
    messages = chat.messages
    ends = [
        at + 1 for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)
    ]
    for end in ends[-1:] if train_on == "last" else ends:
        if end == len(messages):
            yield whole
        elif "turns merged" not in whole.remarks or messages[end]["role"] != "assistant":
            try:
                opening = format(chat._replace(messages=messages[:end]))
            except BadChat:  # The reply is left to the next sample.
                continue
            if opening.replies[-1].start > longest:
                return
            yield opening


def _continues(opening: Formatted, longer: Formatted) -> bool:
    """Whether the longer text has the other's last reply in the same form and context."""
    last = opening.replies[-1]
    return (
        longer.text.startswith(opening.text[: last.end])
        and longer.replies[len(opening.replies) - 1][:2] == last[:2]
    )


def _after(sample: Formatted, done: int) -> Formatted:
    """The sample with no loss on its first `done` replies, or on anything before them."""
    if not done:
        return sample
    start, replies = sample.replies[done - 1].end, sample.replies[done:]
    spans = [(max(first, start), end) for first, end in sample.spans if end > start]
    removed = "".join(reply.removed for reply in replies)
    return sample._replace(spans=spans, replies=replies, removed=removed)
