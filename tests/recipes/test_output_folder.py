"""The saved model replaces neither an input nor a file that the recipe did not write."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import DataError
from recipes import output_folder
from recipes.causal_lm import CausalLM
from tests.text.support import CHATML, chat, module, numbered_chats, tiny_model
from tests.training import quiet_trainer


def fit(lm, data=None, **options):
    quiet_trainer(max_steps=1, **options).fit(lm, data or module(numbered_chats(4)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def writing(**files):
    return lambda folder: [(folder / name).write_text(text) for name, text in files.items()]


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("base", "base model"),
        ("base/../base", "base model"),
        ("other", "holds 'config.json'"),
        ("notes", "holds 'a.txt'"),
        ("notes/a.txt", "is a file"),
        ("notes/a.txt/model", "is a file"),
    ],
)
def test_an_unsafe_folder_is_refused_before_the_first_step(tmp_path, output, reason):
    output_folder.write(tmp_path / "base", tiny_model().save_pretrained)
    tiny_model().save_pretrained(tmp_path / "other")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("mine")
    before = contents(tmp_path)
    lm = CausalLM(tmp_path / "base", output_dir=tmp_path / output)
    lm.training_step = lambda *_: pytest.fail("it began to train")
    with pytest.raises(DataError, match=f"{reason}.*output_dir"):
        fit(lm)
    assert contents(tmp_path) == before


def test_the_adapters_folder_is_checked_too(tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "out-lora").write_text("mine")
    with pytest.raises(DataError, match="out-lora is a file"):
        fit(CausalLM(tiny_model(), lora_rank=2, output_dir=tmp_path / "out"))


def test_our_own_folder_is_written_again_and_may_hold_the_runs_checkpoints(tmp_path):
    for width in (32, 16):
        saver = ModelCheckpoint(tmp_path / "steps", f"width{width}")
        lm = CausalLM(tiny_model(hidden_size=width), output_dir=tmp_path)
        fit(lm, callbacks=[saver], enable_checkpointing=True)
        (tmp_path / "notes.txt").open("a").close()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.hidden_size == 16
    assert (tmp_path / "notes.txt").exists() and (tmp_path / "steps" / "width32.ckpt").exists()


def test_a_failed_save_keeps_the_earlier_model_and_a_good_one_leaves_none_of_it(tmp_path):
    def fail(folder):
        writing(a="half")(folder)
        raise OSError("No space left on device")

    output_folder.write(tmp_path, writing(a="1", b="1"))
    before = contents(tmp_path)
    with pytest.raises(OSError, match="No space"):
        output_folder.write(tmp_path, fail)
    assert contents(tmp_path) == before
    output_folder.write(tmp_path, writing(a="2"))
    assert {path.name for path in tmp_path.iterdir()} == {"a", output_folder.MANIFEST}
    assert (tmp_path / "a").read_text() == "2"


def test_a_file_that_came_during_training_stays_and_so_does_the_model(tmp_path):
    (tmp_path / "a").write_text("theirs")
    with pytest.raises(DataError, match="the trained model is in"):
        output_folder.write(tmp_path, writing(a="ours"))
    assert sorted(contents(tmp_path).values()) == [b"ours", b"theirs"]


def test_the_saved_template_defaults_to_the_variables_of_training(tmp_path):
    template = "\n{{ mood }} {{ 'on' if think else 'off' }}" + CHATML
    variables = {"mood": 'it\'s\n"é" {{ 1 }} %}', "think": True}
    data = module([chat("a", "b")], chat_template=template, chat_template_kwargs=variables)
    fit(CausalLM(tiny_model(), output_dir=tmp_path), data)
    saved = AutoTokenizer.from_pretrained(tmp_path)

    def text(**options):
        return saved.apply_chat_template(chat("a")["messages"], tokenize=False, **options)

    assert text() == text(chat_template=template, **variables)
    assert " off<|im_start|>" in text(think=False)
