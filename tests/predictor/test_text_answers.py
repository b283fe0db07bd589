"""Tuning tiny text models, and their answers for raw strings."""

import json
import pickle
import warnings

import numpy as np
import optax
import pandas as pd
import pyarrow.parquet
import pytest
import tiny_text
from tiny_text import BERT, CLOSE, LLAMA, T5, ids_of

from axonal import Predictor, cli, data, nn, train
from axonal.codecs.detokenizer import Detokenizer
from axonal.codecs.encoding import schema_of
from axonal.core.errors import AxonalWarning, ConfigError, DataError

REVIEWS = {"review": ["good film", "bad film", "the plot is good", "bad, bad plot"]}
REVIEWS |= {"mood": ["up", "down", "up", "down"], "stars": [4.5, 1.0, 4.0, 0.5]}
REVIEWS |= {"film": [1, 1, 0, 0], "liked": [True, False, True, False]}
CHAT = [{"role": "user", "content": "Hi"}]


def tuned(model, weights, dataset, loss="cross_entropy", epochs=60):
    trainer = train.Trainer(model, loss, optax.adam(0.01))
    return trainer.fit(dataset.batch(4), epochs, weights=weights, progress=False)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_text.write(tmp_path_factory.mktemp("bert"), BERT)


@pytest.fixture(scope="module")
def classifier(bert):
    model, weights = nn.pretrained(bert, classes=2)
    reviews = data.from_texts(REVIEWS, "review", "mood", encoding=weights.encoding)
    return tuned(model, weights, reviews).predictor()


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    """It answers "Hi" with "Ça va 😀 END."."""
    model, weights = nn.pretrained(tiny_text.write(tmp_path_factory.mktemp("llama"), LLAMA))
    chats = [[*CHAT, {"role": "assistant", "content": "Ça va 😀 END."}]]
    return tuned(
        model, weights, data.from_chats(chats, encoding=weights.encoding), epochs=150
    ).predictor()


def test_each_text_gets_the_answer_that_it_gets_alone_in_any_container(classifier):
    texts = ["bad", "the plot is good", "", "good film"]
    answers = classifier.predict(texts)
    assert answers.column_names == ["mood", "mood_down", "mood_up"]
    for text, up in zip(texts, answers["mood_up"].to_pylist(), strict=True):
        (logits,) = classifier.model.predict(classifier.weights, [ids_of(f"[CLS] {text} [SEP]")])
        assert up == pytest.approx(np.exp(logits[1]) / np.exp(logits).sum(), abs=1e-5)
    frame = pd.DataFrame({"review": texts, "id": range(4)}, index=list("abcd"))
    for rows in np.array(texts), iter(texts), {"review": texts}, frame, frame["review"]:
        np.testing.assert_allclose(
            classifier.predict(rows)["mood_up"], answers["mood_up"], atol=1e-6
        )
    assert list(classifier.predict(frame["review"]).index) == list("abcd")
    assert list(classifier.predict(frame, keep="id"))[:2] == ["id", "mood"]
    assert classifier.predict("good film")["mood"].to_pylist() == ["up"]
    assert classifier.predict([]).schema == answers.schema


def test_a_string_is_never_opened_and_a_path_is(classifier, tmp_path):
    (file := tmp_path / "a.txt").write_text("good film\n\nbad film\n")
    assert len(classifier.predict(str(file), quiet=True)) == 1
    assert classifier.predict(file)["mood"].to_pylist()[::2] == ["up", "down"]
    assert classifier.predict(file, keep="text")["text"].to_pylist() == [
        "good film",
        "",
        "bad film",
    ]


def test_a_missing_text_raises_or_gets_no_answer(classifier):
    with pytest.raises(DataError, match="row 1 has no value"):
        classifier.predict(["good film", float("nan")])
    assert classifier.predict([None, "bad film"], missing="drop")["mood"].to_pylist() == [
        None,
        "down",
    ]
    with pytest.raises(DataError, match="takes single texts, and got pairs"):
        classifier.predict([("good", "bad")])
    with pytest.raises(ConfigError, match="writes no text"):
        classifier.generate("good")


def test_the_saved_file_answers_from_the_command_line(classifier, tmp_path, capsys):
    classifier.save(model := tmp_path / "mood.safetensors")
    (rows := tmp_path / "a.csv").write_text("id,review\n01,bad film\n02," + "good " * 20)
    out = tmp_path / "out.parquet"
    with warnings.catch_warnings(action="always"):
        assert cli.main(["predict", str(model), str(rows), "-o", str(out), "--keep", "id"]) == 0
    assert "Cut 1 of 2 texts to 12 tokens" in capsys.readouterr().err
    assert pyarrow.parquet.read_table(out).to_pylist()[0].items() >= {
        ("id", "01"),
        ("mood", "down"),
    }
    assert pickle.loads(pickle.dumps(classifier)).predict("bad film")["mood"][0].as_py() == "down"


@pytest.mark.parametrize(
    ("target", "classes", "loss", "problem"),
    [
        ("stars", 1, "mse", "regression"),
        (["film", "liked"], 2, "binary_cross_entropy", "multi_label_classification"),
    ],
)
def test_numbers_and_several_labels_keep_their_meaning_in_the_hubs_format(
    bert, tmp_path, target, classes, loss, problem
):
    model, weights = nn.pretrained(bert, classes=classes)
    run = tuned(
        model,
        weights,
        data.from_texts(REVIEWS, "review", target, encoding=weights.encoding),
        loss,
        150,
    )
    nn.save_pretrained(tmp_path, model, run.weights)
    assert json.loads((tmp_path / "config.json").read_text())["problem_type"] == problem
    for predictor in run.predictor(), Predictor.pretrained(tmp_path):
        answers = predictor.predict(REVIEWS["review"])
        if target == "stars":
            np.testing.assert_allclose(answers[0], REVIEWS["stars"], atol=0.3)
        else:
            assert [answers[name].to_pylist() for name in target] == [REVIEWS[n] for n in target]


def test_a_tagger_learns_from_words_and_gives_spans_of_the_text(bert):
    model, weights = nn.pretrained(bert, classes=4, task="tagging")
    rows = {"words": [["Annas", "in", "New", "York", ",", "Oslo", "Oslo"]]}
    rows["tags"] = [["B-PER", "O", "B-LOC", "I-LOC", "O", "B-LOC", "B-LOC"]]
    run = tuned(model, weights, data.from_texts(rows, "words", "tags", encoding=weights.encoding))
    found = run.predictor().predict([" Ánnas in New  York, Oslo Oslo", ""])["entities"].to_pylist()
    assert [[(e["label"], e["text"], e["start"]) for e in row] for row in found] == [
        [("PER", "Ánnas", 1), ("LOC", "New  York", 10), ("LOC", "Oslo", 21), ("LOC", "Oslo", 26)],
        [],
    ]


def test_a_word_with_punctuation_is_one_entity_at_its_place_in_the_cell(bert):
    model, weights = nn.pretrained(bert, classes=2, task="tagging")
    rows = {"words": [["in", "U.S", "Oslo"]], "tags": [["O", "B-LOC", "B-LOC"]]}
    run = tuned(model, weights, data.from_texts(rows, "words", "tags", encoding=weights.encoding))
    (found,) = (
        run.predictor().predict({"text": ["  in U.S Oslo"]}, column="text")["entities"].to_pylist()
    )
    assert [(e["text"], e["start"]) for e in found] == [("U.S", 5), ("Oslo", 9)]
    for given in rows, rows["words"]:
        assert run.predictor().predict(given)["tags"].to_pylist() == rows["tags"]


def test_a_new_head_may_be_frozen_only_once_it_has_trained(classifier, bert):
    model, weights = nn.pretrained(bert, classes=2)
    reviews = data.from_texts(REVIEWS, "review", "mood", encoding=weights.encoding).batch(4)
    trainer = train.Trainer(model, "cross_entropy", optax.adam(0.01), frozen="head")
    with pytest.raises(ConfigError, match="the new head is random"):
        trainer.fit(reviews, 1, weights=weights)
    assert (
        trainer.fit(reviews, 1, weights=classifier.weights, progress=False).history["loss"][0] < 0.5
    )


def test_embeddings_that_were_tuned_on_pairs_have_those_cosines(bert, tmp_path):
    model, weights = nn.pretrained(bert, task="similarity")
    rows = {"a": ["good film", "good film"], "b": ["oslo", "good plot is"], "alike": [0.9, -0.2]}
    pairs = data.from_texts(rows, ("a", "b"), "alike", encoding=weights.encoding)
    run = tuned(model, weights, pairs, "mse", 150)
    np.testing.assert_allclose(run.predictor().predict(rows)["alike"], rows["alike"], atol=0.05)
    nn.save_pretrained(tmp_path, model, run.weights)
    vectors = Predictor.pretrained(tmp_path).predict(["good film", *rows["b"]])["embedding"]
    first, *others = (v / np.linalg.norm(v) for v in np.array(vectors.to_pylist()))
    np.testing.assert_allclose(np.dot(others, first), rows["alike"], atol=0.05)


def test_a_chat_model_writes_and_streams_whole_characters(chatter, compilations):
    text = chatter.generate(CHAT, 40)
    assert (text, text.finish_reason, text.ids[-1]) == ("Ça va 😀 END.", "stop", CLOSE)
    assert len(text.logprobs) == len(text.ids) == len(text.encode()) + 1
    with compilations() as compiled:
        assert list(chatter.stream(CHAT, 40)) == list(text)
    assert not compiled
    assert chatter.generate([CHAT, CHAT], 4) == ["Ça ", "Ça "]
    assert chatter.generate(CHAT, 4).finish_reason == "length"
    for rows in CHAT, [CHAT], {"messages": [CHAT]}:
        assert chatter.predict(rows, steps=40).to_pydict() == {"generated": [text]}
    begun = [*CHAT, {"role": "assistant", "content": "Ça va"}]
    assert chatter.generate(begun, 30) == " 😀 END."


@pytest.mark.parametrize("beams", [1, 2])
def test_the_text_ends_before_a_stop_string(chatter, beams):
    text = chatter.generate(CHAT, 40, stop=["va?", " END"], beams=beams)
    assert (text, text.finish_reason, bytes(text.ids)) == (
        "Ça va 😀",
        "stop",
        "Ça va 😀 END".encode(),
    )
    assert "".join(chatter.stream(CHAT, 40, stop=".!", beams=beams)) == "Ça va 😀 END."


def test_pieces_join_to_the_decoded_text_for_any_bytes(chatter):
    tokenizer, rng = schema_of(chatter.encoding).text.tokenizer, np.random.default_rng(0)
    parts = [b"a", "é".encode(), "😀".encode(), b"\xf0\x9f", b"\x80", "\ufffd".encode()]
    for _ in range(200):
        ids = list(b"".join(parts[n] for n in rng.integers(len(parts), size=6)))
        decoder = Detokenizer(tokenizer, list("x😀é".encode()), [])
        pieces = [decoder.add(id, is_last=n == len(ids)) for n, id in enumerate(ids, 1)]
        assert "".join(pieces) == bytes(ids).decode(errors="replace")


def test_published_settings_are_the_defaults(tmp_path):
    published = {"do_sample": True, "top_k": 9, "repetition_penalty": 1.5, "max_new_tokens": 5}
    predictor = Predictor.pretrained(tiny_text.write(tmp_path, LLAMA, generation_config=published))
    pair = predictor.model, predictor.weights
    (drawn,) = nn.generate(*pair, [[97]], 5, top_k=9, repetition_penalty=1.5, seed=3)
    assert predictor.generate("a", seed=3).ids == drawn.tolist()
    for options in {"temperature": 0}, {"beams": 2}:
        (chosen,) = nn.generate(*pair, [[97]], 5, repetition_penalty=1.5, **options)
        assert predictor.generate("a", **options).ids == chosen.tolist() != drawn.tolist()
    tiny_text.write(tmp_path, LLAMA, generation_config={"min_p": 0.1})
    with pytest.warns(AxonalWarning, match="does not apply .* min_p"):
        Predictor.pretrained(tmp_path).generate("a", 1)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("a", {"max_new_tokens": 3}, ConfigError, "Use steps="),
        ("a", {"stop": 5}, ConfigError, "stop is a string"),
        ("a", {"beams": 2, "top_p": 0.5}, ConfigError, "draws nothing"),
        ("a" * 97, {}, DataError, "has 97 tokens, and this model reads at most 96"),
        ([{"role": "human", "content": "a"}], {}, DataError, "the role one of"),
    ],
)
def test_a_mistake_in_generating_raises_before_the_first_piece(
    chatter, prompt, options, error, message
):
    with pytest.raises(error, match=message):
        chatter.stream(prompt, **options)


def test_an_encoder_decoder_learns_pairs_and_writes_a_column(tmp_path):
    model, weights = nn.pretrained(tiny_text.write(tmp_path, T5))
    rows = {"en": ["one", "three"], "fr": ["un", "trois"]}
    run = tuned(
        model, weights, data.from_texts(rows, "en", "fr", encoding=weights.encoding), epochs=200
    )
    assert run.predictor().predict(rows, steps=9).to_pydict() == {"fr": rows["fr"]}
