"""Files of predictions become a submission in the sample's form."""

from pathlib import Path

import pytest

from recipes.command import main

HEADER = "path,class,confidence,probability_cat,probability_dog\n"
CLASSES_ALONE = "path,class,confidence\n/b.jpg,cat,1\n"
FOLDS = [
    HEADER + "/test/007.jpg,cat,0.6,0.6,0.4\n/test/b.jpg,cat,0.9,0.9,0.1\n",
    HEADER + "/test/b.jpg,cat,0.7,0.7,0.3\n/test/007.jpg,dog,1,0,1\n",
]


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(sample, *options, folds=FOLDS):
        for number, text in enumerate(folds):
            Path(f"{number}.csv").write_text(text)
        Path("sample.csv").write_text(sample)
        main(["submit", *(f"{n}.csv" for n in range(len(folds))), "--like", "sample.csv", *options])
        return Path("submission.csv").read_text()

    return run


@pytest.mark.parametrize(
    ("sample", "options", "expected"),
    [
        ("id,label\nb,cat\n7,cat\n", [], "id,label\nb,cat\n7,dog\n"),
        ("id,Dog,cat\n007.jpg,0,0\n", [], "id,Dog,cat\n007.jpg,0.7,0.3\n"),
        ("label,id\ncat,b\ncat,7\n", [], "label,id\ncat,b\ndog,7\n"),
        ("dog,Image,cat\n0,b,0\n", [], "dog,Image,cat\n0.2,b,0.8\n"),
        ("id,target\nb,0.5\n", ["--probability_of", "dog"], "id,target\nb,0.2\n"),
    ],
)
def test_the_average_is_written_in_the_form_of_the_sample(submit, sample, options, expected):
    assert submit(sample, *options) == expected


def test_values_are_averaged(submit):
    folds = [f"path,prediction\n/a.jpg,{value}\n" for value in (1, 2)]
    assert submit("id,age\na,0\n", folds=folds) == "id,age\na,1.5\n"


def test_a_tables_rows_are_found_by_the_samples_id_column(submit):
    folds = ["item,Id,class,confidence\ntrain/0,0892,1,0.9\ntrain/1,893,0,0.6\n"]
    assert submit("Id,Survived\n893,1\n892,0\n", folds=folds) == "Id,Survived\n893,0\n892,1\n"
    folds = ["item,Key,class,confidence,label\ntrain/0,0,1,0.9,0\ntrain/1,1,0,0.6,1\n"]
    assert submit("label,Key\n0,1\n0,0\n", folds=folds) == "label,Key\n0,1\n1,0\n"


def test_a_class_that_is_named_like_a_column_of_ids_is_still_a_class(submit):
    folds = ["path,class,confidence,probability_image,probability_text\n/a.jpg,text,1,0,1\n"]
    assert submit("id,image,text\na,0,0\n", folds=folds) == "id,image,text\na,0,1\n"


def test_several_labels_have_spaces_between_them(submit):
    folds = [HEADER + "/a.jpg,cat|dog,0.8,0.9,0.8\n"]
    assert submit("id,tags\na,cat\n", folds=folds) == "id,tags\na,cat dog\n"


@pytest.mark.parametrize(
    ("sample", "options", "folds", "message"),
    [
        ("id,label\nb,cat\nc,cat\n", [], FOLDS, "'c' in the sample fits 0"),
        ("id,label\nb,0.5\n", [], FOLDS, "--probability_of"),
        ("id,cat,cow\nb,0,0\n", [], FOLDS, "the model predicts"),
        ("id,label\nb,0.5\n", ["--probability_of", "cow"], FOLDS, "'cow', but the model"),
        ("id,cat,dog\nb,0,0\n", ["--probability_of", "cat"], FOLDS, "for one column"),
        ("id,label\nb,cat\n", ["--out", "sample.csv"], FOLDS, "one of the inputs"),
        ("id,label\nb,cat\n", [], 2 * [CLASSES_ALONE], "--probabilities"),
        ("id,label\nb,0.5\n", [], [CLASSES_ALONE], "--probabilities"),
        ("id,label\nb,cat\n", [], ["path,class,reason\n/b.jpg,,unreadable\n"], "unreadable"),
        ("id,label\n1,cat\n", [], ["item,class\ntrain/0,cat\n"], "sample's ids are in 'id'"),
        ("id,label\n7,cat\n", [], [FOLDS[0], HEADER + "/b.jpg,cat,1,1,0\n"], "fits 0 .* 1.csv"),
    ],
)
def test_what_does_not_fit_is_refused(submit, sample, options, folds, message):
    with pytest.raises(SystemExit, match=message):
        submit(sample, *options, folds=folds)
