"""Near-duplicate chats stay on one side of a carved split, and nothing else moves."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.text.minhash import sketch_texts
from tests.text.support import chat, module, numbered_chats

GREETINGS = ("", "Hi! ", "Hello there, ", "Good morning, I hope that you are well. ")
APART = {"thresholds": {"near duplicate": None}}


def sentences(seed, alphabet="abcdefghijklmnop", space=" "):
    rng = random.Random(seed)
    words = ["".join(rng.choices(alphabet, k=rng.randint(2, 7))) for _ in range(3000)]
    return lambda count: space.join(rng.choices(words, k=count))


def held_out(rows, **options):
    return module(rows, val_split=0.2, **options).parts["val"].rows.array()


@pytest.mark.parametrize(
    "variant", ["greeting", "greeting turn", "short reply", "one word changed", "no spaces"]
)
def test_copies_stay_together(variant):
    say = sentences(0, "天地人山水火木金土日月星", "") if variant == "no spaces" else sentences(0)
    rows = []
    for number in range(60):
        ask, reply = say(9), ("Yes.", "No.")[number % 2] if variant == "short reply" else say(30)
        for greeting in GREETINGS:
            if variant == "greeting turn":
                rows.append(chat(greeting or "Hey", "How can I help?", ask, reply))
            elif variant == "one word changed":
                rows.append(chat(f"{ask} {say(1)}", f"{say(1)} {reply}"))
            else:
                rows.append(chat(greeting + ask, reply))
    assert set(np.bincount(held_out(rows) // 4)) == {0, 4}
    assert set(np.bincount(held_out(rows, **APART) // 4)) != {0, 4}


@pytest.mark.parametrize("shared", ["reply", "instruction", "system", "passage", "template"])
def test_what_many_different_chats_share_joins_none(shared):
    say = sentences(1)
    common, passages = say(80), [say(80) for _ in range(100)]
    make = {
        "reply": lambda i: chat(
            say(8), ("Yes.", "I am sorry, I cannot help.", f"{passages[i % 40][:60]}")[i % 3]
        ),
        "instruction": lambda i: chat(f"{common} {say(8)}", "ABCD"[i % 4]),
        "system": lambda i: chat(say(5), say(5), system=common),
        "passage": lambda i: chat(f"{passages[i % 100]} {say(6)}", say(10)),
        "template": numbered_chats(300).__getitem__,
    }[shared]
    rows = [make(i) for i in range(300)]
    assert held_out(rows).tolist() == held_out(rows, **APART).tolist()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=40), max_size=5))
def test_a_sketch_does_not_depend_on_the_texts_beside_it(texts):
    assert sketch_texts(texts).tolist() == [sketch_texts([text])[0].tolist() for text in texts]


def test_copies_of_chats_that_all_follow_one_pattern_stay_together():
    rows = [
        chat(f"{greeting}What is the capital of country {n}?", f"The capital of it is City{n}.")
        for n in range(200)
        for greeting in GREETINGS
    ]
    assert set(np.bincount(held_out(rows) // 4)) == {0, 4}
