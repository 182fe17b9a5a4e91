"""Masks for every vendor template that trl ships, against two independent references."""

import random
import re
from datetime import datetime

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from datamodules import DataError
from datamodules.text.chat.formats.chat import BadChat
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.chat.templates.formatter import ChatFormatter
from datamodules.text.chat.templates.grammar import REPLY_MARKER
from datamodules.text.chat.templates.samples import samples_of
from tests.text.chat.templates import vendor_chats
from tests.text.chat.templates.vendor_chats import (
    MARKER,
    TEMPLATES,
    TEXT_CHATS,
    TOOL_CHATS,
    VENDORS,
)
from tests.text.support import make_tokenizer, module, shown, trained

# Where a twin's mask departs from "what the model would generate" (whitespace aside).
TWIN_DEPARTURES = {
    "phi": "trains the end-of-text token that follows the stop",
    "nemotron": "trains the <think> that the generation prompt supplies",
    "laguna": "leaves reasoning out, unless enable_thinking is set",
    "deepseekv4": "leaves out the </think> of earlier turns, which GLM's twins train",
    "gemma4_v10": "trains the start of the think block that the prompt supplies",
    "diffusion_gemma": "leaves out a header that the generation prompt does not supply",
}


class Vendor:
    def __init__(self, name):
        self.name, self.source = name, TEMPLATES[name]
        self.markers = sorted(set(MARKER.findall(self.source)))
        self.tokenizer = make_tokenizer(self.source, markers=self.markers)
        self.now = datetime.now()
        self.format = ChatFormatter(
            self.tokenizer, {"default": self.source}, {}, "assistant", self.now
        )
        self.dialect = self.format.usual.dialect

    def chats(self):
        """Each chat that the template takes, as the template takes it, with our result."""
        for kind, row in (TEXT_CHATS | TOOL_CHATS).items():
            chat = ChatReader().read(row)
            try:
                result = self.format(chat)
            except (DataError, BadChat) as refusal:
                assert kind in TOOL_CHATS and "tool" in str(refusal)
                continue
            messages = self.dialect.fold_system(chat.messages) or chat.messages
            yield kind, chat, self.dialect.adapt(messages), result


@pytest.fixture(scope="module", params=VENDORS)
def vendor(request):
    return Vendor(request.param)


def common_start(texts):
    differences = (at for at, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1])
    return texts[0][: next(differences, min(map(len, texts)))]


def render(vendor, messages, tools, source=None, **options):
    texts, spans = render_jinja_template(
        [messages],
        tools,
        chat_template=source or vendor.source,
        **vendor.tokenizer.special_tokens_map,
        **options,
    )
    return texts[0], spans


def test_text_is_the_vendors_and_only_replies_have_loss(vendor):
    for kind, chat, messages, result in vendor.chats():
        text, _ = render(vendor, messages, chat.tools)
        assert result.text.removeprefix(text) in ("", "<|user|>", "<|observation|>"), kind
        assert result.text.count("Ask") == repr(chat).count("Ask"), "the user's text is never lost"
        spans = [result.text[start:end] for start, end in result.spans]
        assert len(spans) == sum(message["role"] == "assistant" for message in messages)
        assert "".join(spans).count("Say") == repr(chat).count("Say"), kind
        for span in spans:
            assert "Ask" not in span, kind
            assert MARKER.findall(span) and span.endswith(MARKER.findall(span)[-1]), (
                "ends in a stop"
            )
        assert ("system folded" in result.remarks) == (len(messages) < len(chat.messages))


def test_a_last_reply_has_loss_from_where_the_generation_prompt_ends(vendor):
    """The slow, obvious oracle: for each reply, render the chat before it and the chat up to it."""
    for kind, chat, messages, _ in vendor.chats():
        if kind == "text with a call" and "gemma" in vendor.name:
            continue  # Gemma 4 moves that text behind the tool's result.
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt, _ = render(vendor, messages[:at], chat.tools, add_generation_prompt=True)
                count = at + 1 + len(chat.messages) - len(messages)
                result = vendor.format(chat._replace(messages=chat.messages[:count]))
                # Earlier turns may be rewritten, so compare from the last words that were asked.
                asked = result.text.rindex("Ask")
                agreed = common_start([prompt[prompt.rindex("Ask") :], result.text[asked:]])
                start = result.spans[-1][0] - asked
                # They may agree on the first characters of two different markers.
                assert agreed[start:] in ("", "<", "<|", "</") and len(agreed) >= start, (kind, at)


def irregular_chat(rng, with_tools, markers):
    """Roles in any order, each message with its own word, and now and then a typed marker."""
    messages = []
    for at in range(rng.randint(2, 6)):
        usual = "assistant" if messages and messages[-1]["role"] in ("user", "tool") else "user"
        role = rng.choice(["system", "user", "assistant"]) if rng.random() < 0.4 else usual
        typed = rng.choice(["", "", "", *rng.choices(markers or [""])])
        if role == "assistant" and with_tools and rng.random() < 0.4:
            messages += [
                vendor_chats.call(f"Say{at}"),
                vendor_chats.result(f"Say{at}", f"Ask{at} {typed}."),
            ]
        else:
            word = "Say" if role == "assistant" else "Ask"
            messages.append({"role": role, "content": f"{word}{at} {typed}."})
    return {"messages": [*messages, {"role": "assistant", "content": "Say9."}]}


def test_any_order_of_turns_is_masked_rightly_or_dropped(vendor):
    rng, masked = random.Random(0), 0
    markers = [marker for marker in vendor.markers if not REPLY_MARKER.search(marker)]
    for _ in range(30):
        row = irregular_chat(rng, vendor.format.usual.grammar.ends_calls, markers)
        try:
            found = vendor.format(ChatReader().read(row))
        except BadChat:
            continue
        masked += 1
        with_loss = "".join(found.text[start:end] for start, end in found.spans)
        assert "Ask" not in with_loss, row
        assert all(word in found.text for word in re.findall(r"Ask\d", repr(row))), row
        assert all(w in with_loss + found.removed for w in re.findall(r"Say\d", repr(row))), row
    assert masked >= 12


def test_masks_equal_those_of_the_twin_with_generation_tags(vendor):
    twin = TEMPLATES.get(f"{vendor.name}_training")
    if twin is None or vendor.name.startswith(tuple(TWIN_DEPARTURES)):
        pytest.skip("no twin, or one that masks otherwise on purpose")
    for kind, chat, messages, result in vendor.chats():
        text, (spans,) = render(
            vendor, messages, chat.tools, twin, return_assistant_tokens_mask=True
        )
        if text == result.text:  # Some twins keep earlier reasoning, and so differ in their text.
            squeezed = [
                "".join("".join(text[start:end] for start, end in some).split())
                for some in (spans, result.spans)
            ]
            assert squeezed[0] == squeezed[1], kind


@pytest.mark.skipif(not VENDORS, reason="needs trl")
@pytest.mark.parametrize("style", ["bytes", "first", "always"])
@pytest.mark.parametrize(
    "name", ["qwen3", "llama3_1", "gemma3", "mistral_7b_v0_3", "glm4moe", "gptoss"]
)
def test_ids_and_masks_hold_for_each_kind_of_tokenizer(name, style):
    vendor = Vendor(name)
    tokenizer = make_tokenizer(vendor.source, style, vendor.markers)
    rows, results = [], []
    for kind, chat, _, _ in vendor.chats():
        rows.append((TEXT_CHATS | TOOL_CHATS)[kind])
        results += samples_of(chat, vendor.format, "assistant", 10**6)
    part = module(rows, tokenizer, clean=False, max_length=8192).parts["train"]
    untrimmed = tokenizer.backend_tokenizer
    untrimmed.post_processor = None
    for row, result in zip(part.rows.array(), results, strict=True):
        ids, has_loss, _ = part.data.read(row[None])
        expected = untrimmed.encode(result.text, add_special_tokens=False)
        assert ids.tolist() == expected.ids
        overlaps = [
            any(a < end and b > start for start, end in result.spans) for a, b in expected.offsets
        ]
        assert has_loss.tolist() == overlaps


@pytest.mark.skipif(not VENDORS, reason="needs trl")
class TestReportedCases:
    def make(self, name, rows, **options):
        markers = sorted(set(MARKER.findall(TEMPLATES[name])))
        return module(rows, make_tokenizer(TEMPLATES[name], markers=markers), **options)

    def test_qwen3_keeps_only_the_last_reasoning_so_each_reply_gets_a_sample(self):
        data = self.make("qwen3", [TEXT_CHATS["reasoning"]])
        assert trained(data) == [
            ["<think>\nThought 1.\n</think>\n\nSay one.<|im_end|>"],
            ["<think>\nThought 3.\n</think>\n\nSay two.<|im_end|>"],
        ]
        assert [issue.issue for issue in data.report] == ["several samples"]

    def test_a_prefilled_empty_think_block_has_no_loss(self):
        row, off = TEXT_CHATS["one turn"], {"enable_thinking": False}
        for data in (
            self.make("qwen3", [row], chat_template_kwargs=off),
            self.make("qwen3", [row | {"chat_template_kwargs": off}]),
        ):
            assert shown(data)[0].endswith("<think>\n\n</think>\n\n«Say one.<|im_end|>»\n")

    @pytest.mark.parametrize(
        "reply",
        [{"content": "A", "reasoning_content": "Hm."}, {"content": "<think>\nHm.\n</think>\n\nA"}],
    )
    def test_with_thinking_turned_off_no_reasoning_is_trained(self, reply):
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", **reply}]
        row, off = {"messages": turns * 2}, {"enable_thinking": False}
        for data in (
            self.make("qwen3", [row], chat_template_kwargs=off),
            self.make("qwen3", [row | {"chat_template_kwargs": off}]),
        ):
            assert trained(data) == [["A<|im_end|>", "A<|im_end|>"]]
            assert "Hm." not in shown(data)[0]
            assert [issue.issue for issue in data.report] == ["reasoning removed"]

    def test_a_switch_in_a_message_changes_what_the_prompt_supplies(self):
        source = TEMPLATES["qwen3"].replace(
            "enable_thinking is defined and enable_thinking is false",
            "'/no_think' in messages[0].content",
        )
        rows = [{"prompt": prompt, "completion": "A"} for prompt in ("Q /no_think", "Q")]
        expected = [["A<|im_end|>"], ["<think>\n\n</think>\n\nA<|im_end|>"]]
        assert trained(module(rows, chat_template=source)) == expected

    def test_glm_learns_the_next_roles_marker_as_its_stop(self):
        data = self.make("glm4moe", [TOOL_CHATS["one call"]])
        stops = [span.rpartition("<")[2] for span in trained(data)[0]]
        assert stops == ["|observation|>", "|user|>", "|user|>"]
        assert data.tokenizer.convert_ids_to_tokens(data.stop_token_ids) == [
            "<|user|>",
            "<|observation|>",
        ]

    def test_turns_that_a_template_cannot_take_in_a_row_are_joined(self):
        roles = ("user", "user", "assistant", "assistant")
        data = self.make(
            "gemma3", [[{"role": r, "content": t} for r, t in zip(roles, "abcd", strict=True)]]
        )
        assert "a\n\nb<end_of_turn>\n<start_of_turn>model\n«c\n\nd<end_of_turn>»" in shown(data)[0]
        assert [issue.issue for issue in data.report] == ["turns merged"]

    @pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "deepseekv3_v2"])
    def test_arguments_give_one_text_whether_parsed_or_a_json_string(self, name):
        ask, call = TOOL_CHATS["ends on a call"]["messages"]
        function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
        as_text = call | {"tool_calls": [{"type": "function", "function": function}]}
        first, second = shown(self.make(name, [[ask, call], [ask, as_text]], clean=False))
        assert first == second and "\\" not in first

    @pytest.mark.parametrize(
        ("name", "reason"), [("smollm2", "would lose"), ("deepseek_r1_distill", "no stop token")]
    )
    def test_a_template_that_cannot_teach_tool_calls_is_refused(self, name, reason):
        with pytest.raises(DataError, match=f"{reason}.* tool calls"):
            self.make(name, [TEXT_CHATS["one turn"], TOOL_CHATS["one call"]]).prepare_data()
