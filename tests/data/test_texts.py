"""`from_texts` and `from_chats`, with tokenizers whose ids can be worked out by hand."""

import json

import numpy as np
import optax
import pandas as pd
import pytest
import tiny_text
from tiny_text import BERT, GPT2, LLAMA, T5, ids_of, spelt

from axonal import data, nn, train
from axonal.core.errors import AxonalWarning, ConfigError, DataError


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    def load(config=BERT, files={}, **options):  # noqa: B006
        folder = tiny_text.write(tmp_path_factory.mktemp("model"), config, **files)
        return nn.pretrained(folder, **options)[1].encoding

    return load


@pytest.fixture(scope="module")
def classifier(encoding):
    return encoding(classes=2)


@pytest.fixture(scope="module")
def writer(encoding):
    return encoding(LLAMA)


def whole(dataset):
    (batch,) = dataset.batch(1000)
    return batch


def real(batch, name="ids", mask="mask"):
    return [row[keep].tolist() for row, keep in zip(batch.x[name], batch.x[mask], strict=True)]


def learned(batch):
    return [spelt(y[weight > 0]) for y, weight in zip(batch.y, batch.weight, strict=True)]


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def test_a_csv_of_texts_gives_ids_masks_and_labels(classifier, tmp_path):
    (file := tmp_path / "a.csv").write_text('mood,text\nup,"Good, FÍLMS"\ndown,\nup,007\ndown,NA\n')
    dataset = data.from_texts(file, target="mood", encoding=classifier)
    batch = whole(dataset)
    framed = ["good , film ##s", "", "[UNK]", "[UNK]"]
    assert real(batch) == [ids_of(f"[CLS] {text} [SEP]") for text in framed]
    assert sorted(batch.x) == ["ids", "mask"]
    assert dataset.encoding.decode(batch.y).tolist() == ["up", "down", "up", "down"]
    assert len(repr(dataset.encoding)) < 3000


def test_a_labelled_csv_may_have_commas_and_lines_in_a_text(classifier, tmp_path):
    (file := tmp_path / "a.csv").write_text('text,mood\n"good, film\nplot",up\nbad,down\n')
    batch = whole(data.from_texts(file, target="mood", encoding=classifier))
    assert real(batch)[0] == ids_of("[CLS] good , film plot [SEP]")
    assert batch.y.tolist() == [1, 0]


def test_a_typed_special_token_stays_text(classifier, writer):
    batch = whole(data.from_texts({"text": ["bad [SEP]"]}, encoding=classifier))
    assert real(batch) == [ids_of("[CLS] bad [ sep ] [SEP]")]
    batch = whole(data.from_chats([turns("<|close|>", "<|op<|open|>en|>")], encoding=writer))
    assert spelt(real(batch)[0]) == "[u:<|close|>];[a:<|op<|open|>en|>]"


def test_a_pair_has_types_and_its_longer_side_is_cut_first_and_told_of(classifier):
    rows = {"a": ["good film", "good"], "b": ["bad " * 20, "bad"]}
    with pytest.warns(AxonalWarning, match="Cut 1 of 2 texts to 8 tokens, the first at row 0"):
        dataset = data.from_texts(rows, ("a", "b"), encoding=classifier, max_length=8)
    assert real(batch := whole(dataset))[0] == ids_of("[CLS] good film [SEP] bad bad bad [SEP]")
    assert real(batch, "types") == [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1]]
    assert dataset.report == {"cut_texts": 1}
    longer = data.from_texts(rows, encoding=dataset.encoding, max_length=12, quiet=True)
    assert len(real(whole(longer))[0]) == 12
    again = data.from_texts(rows, encoding=dataset.encoding, quiet=True)
    assert real(whole(again)) == real(batch)


def test_rows_without_a_text_or_a_target_are_named_or_dropped(classifier):
    rows = pd.DataFrame({"text": ["good", None, "bad", "plot"], "y": [1.0, 2, None, 4]})
    rows["w"], rows["author"] = [5.0, 6, 7, 8], list("abcd")
    with pytest.raises(DataError, match="row 1, column 'text' has no value"):
        data.from_texts(rows, encoding=classifier)
    with pytest.warns(AxonalWarning, match="Left out 2 of 4 rows"):
        dataset = data.from_texts(rows, target="y", weight="w", encoding=classifier, missing="drop")
    batch = whole(dataset)
    assert [ids[1] for ids in real(batch)] == ids_of("good plot")
    assert (batch.y.tolist(), batch.weight.tolist()) == ([1, 4], [5, 8])
    assert dataset.keys()["row"].to_pylist() == [0, 3]
    assert [len(part) for part in dataset.folds(2, group="author")[0]] == [1, 1]


def test_labels_take_the_ids_of_the_published_head_by_name_or_by_number(encoding):
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "up", 1: "down"}}
    published = encoding(BERT | head)
    for labels in ["down", "up", "down"], [1, 0, 1], ["DOWN", "Up", "DOWN"]:
        dataset = data.from_texts(
            {"text": ["good"] * 3, "y": labels}, target="y", encoding=published
        )
        assert whole(dataset).y.tolist() == [1, 0, 1]
        assert dataset.encoding.decode([0]).tolist() == ["up"]


def test_shuffled_batches_come_in_a_few_lengths_with_little_padding(writer):
    lengths = np.random.default_rng(0).choice([4, 5, 30, 90], 3000, p=[0.4, 0.4, 0.15, 0.05])
    dataset = data.from_texts({"text": ["x" * n for n in lengths]}, encoding=writer)
    batches = list(dataset.shuffle(0).batch(8))
    assert {batch.x["ids"].shape[1] for batch in batches} == {5, 30, 90}
    assert sum(batch.x["mask"].sum() for batch in batches) == lengths.sum()
    assert sum(batch.x["mask"].size for batch in batches) < 1.1 * lengths.sum()


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_gives_windows_that_lose_no_token(writer, tmp_path, charset):
    (file := tmp_path / "book.txt").write_bytes("Déjà vu, said\r\nthe café.".encode(charset))
    batch = whole(data.from_texts(file, encoding=writer, max_length=8))
    assert batch.y.shape == (4, 8)
    assert spelt(batch.y[batch.weight > 0]) == "éjà vu, said\nthe café.]"
    assert spelt(batch.x["ids"][batch.x["mask"]]) == "Déjà vu, said\nthe café."


def test_only_what_follows_a_prompt_is_learned(writer, encoding):
    rows = {"q": ["1+1=", "Hi"], "a": ["2", "Yo"]}
    batch = whole(data.from_texts(rows, "q", "a", encoding=writer))
    assert (list(map(spelt, real(batch))), learned(batch)) == (["1+1=2", "HiYo"], ["2]", "Yo]"])
    batch = whole(data.from_texts(rows, "q", "a", encoding=encoding(T5)))
    assert list(map(spelt, real(batch))) == rows["q"]
    assert list(map(spelt, real(batch, "decoder_ids", "decoder_mask"))) == ["[2", "[Yo"]
    assert learned(batch) == ["2]", "Yo]"]


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "jsonl"])
def test_prompts_and_answers_keep_their_spaces_and_lines(writer, tmp_path, form):
    rows = pd.DataFrame({"q": ["def f():\n", 'a, "b"\nc, d ', "is"], "a": ["  1\n", "e", " blue"]})
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    source = rows if form == "frame" else tmp_path / f"a.{form}"
    batch = whole(data.from_texts(source, "q", "a", encoding=writer))
    assert list(map(spelt, real(batch))) == (rows["q"] + rows["a"]).tolist()


def test_a_blank_answer_in_a_csv_is_missing(writer, tmp_path):
    (file := tmp_path / "a.csv").write_text("q,a\nsky?,blue\ngrass?, \n,red\n")
    with pytest.raises(DataError, match=r"row 1 \(line 3\), column 'a' has no value"):
        data.from_texts(file, "q", "a", encoding=writer)
    kept = data.from_texts(file, "q", "a", encoding=writer, missing="drop", quiet=True)
    assert (learned(whole(kept)), kept.report) == (["blue]"], {"dropped_rows": 2})


def test_several_text_files_are_separate_documents(writer, tmp_path):
    (tmp_path / "more").mkdir()
    files = [tmp_path / "a.txt", tmp_path / "more" / "b.txt"]
    for file, text in zip(files, ["xa; b", "xc"], strict=True):
        file.write_text(text)
    for source in tmp_path, files, f"{tmp_path}/**/*.txt":
        assert learned(whole(data.from_texts(source, encoding=writer))) == ["a; b]", "c]"]


def test_lists_of_labels_become_a_column_each(classifier):
    rows = {"text": ["good", "bad", "plot"], "genres": [["war", "art"], [], ["war"]]}
    dataset = data.from_texts(rows, target="genres", encoding=classifier)
    assert dataset.encoding["target"] == ["art", "war"]
    assert whole(dataset).y.tolist() == [[True, True], [False, False], [False, True]]
    later = {"text": ["good"], "genres": [["war"]]}
    assert whole(data.from_texts(later, target="genres", encoding=dataset.encoding)).y.tolist() == [
        [False, True]
    ]


def test_a_turn_of_weight_0_is_not_learned_and_no_tool_call_is_lost(writer):
    chat = turns("a", "b", "c", "d")
    chat[1]["weight"] = 0
    assert learned(whole(data.from_chats([chat], encoding=writer))) == ["d]"]
    chat[3]["tool_calls"] = [{"name": "look"}]
    with pytest.raises(DataError, match="tool_calls, which the model's template would leave out"):
        data.from_chats([chat], encoding=writer)


def test_only_the_assistants_turns_and_their_ends_are_learned(writer, tmp_path):
    chats = [turns("Hi", " Hi ", "é?", "é!"), turns("a", ""), turns("No answer")]
    (file := tmp_path / "chats.jsonl").write_text(
        "\n".join(json.dumps({"messages": c}) for c in chats)
    )
    for source in chats, file, pd.DataFrame({"messages": chats}):
        with pytest.warns(AxonalWarning, match="Left out 1 of 3 rows"):
            batch = whole(data.from_chats(source, encoding=writer))
        assert spelt(real(batch)[0]) == "[u:Hi];[a:Hi];[u:é?];[a:é!]"
        assert learned(batch) == ["Hi]é!]", "]"]


def test_turns_are_found_where_a_template_moves_text_or_marks_them(encoding):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ 'S' * (loop.revindex < 3) }}"
        "({{ m.content }}){% else %}{% generation %}{{ m.content }} <|close|>{%- endgeneration %}"
        "{% endif %}{% endfor %}"
    )
    moving = encoding(LLAMA, {"tokenizer_config": {"chat_template": template}})
    batch = whole(data.from_chats([turns("a", "a", "b", "cd")], encoding=moving))
    assert (spelt(real(batch)[0]), learned(batch)) == ("(a)a ]S(b)cd ", ["a ]cd ]"])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{{ messages.__class__.__mro__[1].__subclasses__() }}",
            "fails on this chat: SecurityError",
        ),
        ("{{ raise_exception('No users') }}", "row 0: .* refuses this chat: 'No users'"),
    ],
)
def test_a_template_runs_no_code_and_may_refuse(encoding, template, message):
    strict = encoding(LLAMA, {"tokenizer_config": {"chat_template": template}})
    with pytest.raises(DataError, match=message):
        data.from_chats([turns("a", "b")], encoding=strict)


@pytest.mark.parametrize("config", [LLAMA, GPT2])
def test_packed_rows_give_the_loss_of_separate_ones(config, tmp_path):

    chats = [turns("q" * (n % 7), "abcdefgh"[: n % 9] + str(n)) for n in range(20)]
    losses, rows = [], []
    for packed in False, True:
        model, weights = nn.pretrained(tiny_text.write(tmp_path, config), packed=packed)
        dataset = data.from_chats(chats, encoding=weights.encoding, max_length=64)
        trainer = train.Trainer(model, "cross_entropy", optax.sgd(0.1))
        losses.append(trainer.evaluate(weights, dataset.batch(32))["loss"])
        rows.append(len(dataset))
    assert rows == [20, 6]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    plain = nn.pretrained(tmp_path)
    np.testing.assert_array_equal(
        *(nn.generate(*m, [[5, 6]], 4) for m in (plain, (model, weights)))
    )


def test_a_words_first_token_takes_its_tag(encoding):
    tagger = encoding(classes=5, task="tagging")
    rows = {"words": [["Annas", "in", "U.S.", "Oslo"], ["New", "York"]]}
    rows["tags"] = [["B-PER", "O", "B-LOC", "B-LOC"], ["B-LOC", "I-LOC"]]
    dataset = data.from_texts(rows, "words", "tags", encoding=tagger)
    batch = whole(dataset)
    assert real(batch)[0] == ids_of("[CLS] anna ##s in u . s . oslo [SEP]")
    assert batch.weight[0].tolist() == [0, 1, 0, 1, 1, 1, 1, 1, 1, 0]
    tags = dataset.encoding.decode(batch.y[0][batch.weight[0] > 0]).tolist()
    assert tags == ["B-PER", "O", "B-LOC", "I-LOC", "I-LOC", "I-LOC", "B-LOC"]
    for wrong, message in ([["O"], ["O"]], "must list 4 tags"), ([[0] * 4, [0] * 2], "by number"):
        with pytest.raises(DataError, match=f"row 0, column 'tags' .*{message}"):
            data.from_texts(rows | {"tags": wrong}, "words", "tags", encoding=tagger)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (["good film"], {}, DataError, "Pass texts as a table"),
        ({"review": ["a"]}, {}, DataError, "unknown column 'text'"),
        ({"text": [3]}, {}, DataError, "row 0, column 'text' holds 3, and not text"),
        ({"text": [["a"]]}, {}, DataError, "task='tagging'"),
        ({"text": ["a"]}, {"target": "TEXT"}, ConfigError, "both the text and the target"),
        ({"text": ["a"]}, {"max_length": 13}, ConfigError, "reads at most 12 tokens"),
        ({"text": ["a"]}, {"column": ["a", "b", "c"]}, ConfigError, "two for a pair"),
        ({"text": ["a"]}, {"encoding": None}, ConfigError, "encoding=weights.encoding"),
    ],
)
def test_a_mistake_with_texts_names_its_cause(classifier, source, options, error, message):
    with pytest.raises(error, match=message):
        data.from_texts(source, **{"encoding": classifier, **options})


def test_a_mistake_with_chats_names_its_cause(classifier, writer):
    with pytest.raises(ConfigError, match="no chat template"):
        data.from_chats([turns("a", "b")], encoding=classifier)
    with pytest.raises(ConfigError, match=r"Pass \[chat\]"):
        data.from_chats(turns("a", "b"), encoding=writer)
    with pytest.raises(DataError, match=r"row 1 has the message \{'from': 'human'"):
        data.from_chats([turns("a", "b"), [{"from": "human", "value": "a"}]], encoding=writer)
    with pytest.raises(DataError, match="half a character"):
        data.from_chats([turns("a", "\ud83d")], encoding=writer)
