"""Templates by name, and the tokens that they need."""

import lightning as L
import pytest

from datamodules import DataError
from tests.text.support import CHATML, WITH_TOOLS, chat, make_tokenizer, module, tiny_model, trained

ROWS = [chat("a <|im_end|>", "b")]
PLAIN_MARKERS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def base_tokenizer(template=None):
    return make_tokenizer(template, markers=())


@pytest.mark.parametrize(("own", "given"), [(None, "chatml"), (None, CHATML), (CHATML, None)])
def test_missing_markers_become_tokens_of_a_copy(own, given):
    base = base_tokenizer(own)
    size = len(base)
    data = module(ROWS, base, chat_template=given)
    assert len(base) == size and data.added_token_ids == data.marker_token_ids == [size, size + 1]
    assert [base.decode(ids) for ids in data.added_token_pieces.values()] == [
        "<|im_end|>",
        "<|im_start|>",
    ]
    assert data.stop_token_ids == [size]
    ids = next(iter(data.train_dataloader()))["input_ids"][0].tolist()
    assert ids.count(size) == ids.count(size + 1) == 2, "the typed marker stays text"
    assert "New tokens for the chat template: <|im_end|>, <|im_start|>" in data.summary()


def test_markers_stay_text_if_the_model_knows_them_so_or_the_user_says_so():
    instruct = base_tokenizer(PLAIN_MARKERS)
    for data in (
        module(ROWS, instruct),
        module(ROWS, instruct, chat_template="{{ bos_token }}" + PLAIN_MARKERS),
        module(ROWS, instruct, chat_template="chatml", add_tokens=False),
    ):
        assert data.tokenizer.get_vocab() == instruct.get_vocab() and data.added_token_ids == []


def test_llama3_by_name():
    data = module(ROWS, base_tokenizer(), chat_template="llama3")
    assert trained(data) == [["b<|eot_id|>"]] and len(data.added_token_ids) == 3


def test_another_model_lends_its_template_and_the_tokens_in_it(tmp_path):
    markers = ("<|im_start|>", "<|im_end|>", "<|unused|>")
    make_tokenizer(markers=markers).save_pretrained(tmp_path / "instruct")
    data = module(ROWS, base_tokenizer(), chat_template=tmp_path / "instruct")
    assert data.tokenizer.convert_ids_to_tokens(data.added_token_ids) == list(markers[:2])
    assert trained(data) == [["b<|im_end|>"]]
    with pytest.raises(DataError, match="one of chatml, llama3"):
        module(ROWS, base_tokenizer(), chat_template="chatmll").prepare_data()


def test_a_model_without_the_new_embeddings_is_refused():
    data = module(ROWS, base_tokenizer(), chat_template="llama3")
    network = L.LightningModule()
    network.model = tiny_model()
    network.validation_step = lambda batch, *_: network.model(**batch).loss
    data.val = ROWS
    trainer = L.Trainer(barebones=True, accelerator="cpu")
    with pytest.raises(DataError, match="resize_token_embeddings.*add_tokens=False"):
        trainer.validate(network, data)
    network.model.resize_token_embeddings(len(data.tokenizer), mean_resizing=False)
    trainer.validate(network, data)


def test_the_tokenizer_is_saved_with_a_template_that_adds_no_token(tmp_path):
    given = make_tokenizer()
    data = module(ROWS, given, chat_template=WITH_TOOLS)
    data.tokenizer.save_pretrained(tmp_path)
    assert type(given).from_pretrained(tmp_path).chat_template == WITH_TOOLS
    assert given.chat_template == CHATML and not data.added_token_ids
