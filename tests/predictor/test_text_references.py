"""Published text models from raw strings, against transformers' pipelines and its relatives."""

import json

import numpy as np
import pytest

from axonal import Predictor, data, nn
from axonal.codecs.chat import ChatTemplate
from axonal.codecs.encoding import schema_of
from axonal.core.errors import AxonalWarning, CheckpointError
from axonal.nn.published import hub, tokenizer_files

pytestmark = pytest.mark.slow

LONG = " ".join(f"On day {n}, Anna flew from Oslo." for n in range(120))
TEXTS = ["Angela Merkel met Zoë at the Café Müller in São Paulo 😀", "", "  Dreadful.\tTRULY", LONG]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reachable(load, name, **options):
    try:
        return load(name, **options)
    except CheckpointError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))


def published(name):
    return reachable(Predictor.pretrained, name)


def pipeline(task, name, **options):
    import transformers

    return transformers.pipeline(task, str(name), dtype="float32", **options)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dslim/bert-base-NER", "bert"),  # It has only vocab.txt.
        ("FacebookAI/roberta-base", "roberta"),
        ("FacebookAI/xlm-roberta-base", "xlm-roberta"),
        ("sentence-transformers/all-mpnet-base-v2", "mpnet"),
        ("google-t5/t5-small", "t5"),
        ("distilbert/distilgpt2", "gpt2"),
    ],
)
def test_a_tokenizer_gives_the_ids_of_transformers_from_any_of_its_files(name, kind, tmp_path):
    import transformers

    source = hub.Repository(name, None)
    reachable(source.file, "config.json")
    for file in ("vocab.txt", "vocab.json", "merges.txt", "tokenizer_config.json"):
        if path := source.file(file, optional=True):
            (tmp_path / file).symlink_to(path)
    older = tokenizer_files.read(hub.Repository(tmp_path, None), kind)
    assert (older is None) == (kind in ("t5", "xlm-roberta"))
    peer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = [(a, b) for a in (TEXTS[0], LONG, LONG[:99]) for b in (TEXTS[2], LONG, LONG[:77])]
    for tokenizer in filter(None, [tokenizer_files.read(source, kind), older]):
        for texts in TEXTS, pairs:
            expected = peer(texts, truncation=True, max_length=41)["input_ids"]
            assert [tokens.ids.tolist() for tokens in tokenizer.encode(texts, 41)] == expected
        typed = " ".join(tokenizer.special_ids)
        (tokens,) = tokenizer.encode([typed], framed=False)
        assert set(tokens.ids.tolist()) & set(peer.all_special_ids) <= {peer.unk_token_id}
        assert len(tokens.ids) > len(tokenizer.special_ids)


def test_a_classifier_answers_as_the_pipeline_and_exports_with_its_tokenizer(tmp_path):
    import onnxruntime
    from tokenizers import Tokenizer

    predictor = published(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    with pytest.warns(AxonalWarning, match="Cut 1 of 4 texts to 512 tokens, the first at row 3"):
        answers = predictor.predict(TEXTS).to_pylist()
    expected = pipeline("text-classification", name)(TEXTS, truncation=True)
    for ours, theirs in zip(answers, expected, strict=True):
        assert ours["label"] == theirs["label"]
        assert ours[f"label_{ours['label']}"] == pytest.approx(theirs["score"], abs=1e-4)
    predictor.export(tmp_path / "mood.onnx")
    rows = Tokenizer.from_file(str(tmp_path / "mood.tokenizer.json")).encode_batch(TEXTS)
    inputs = {
        "ids": np.int32([r.ids for r in rows]),
        "mask": np.bool([r.attention_mask for r in rows]),
    }
    labels, negative, _ = onnxruntime.InferenceSession(tmp_path / "mood.onnx").run(None, inputs)
    assert labels.tolist() == [row["label"] for row in answers]
    np.testing.assert_allclose(negative, [row["label_NEGATIVE"] for row in answers], atol=1e-4)


def test_a_reranker_scores_pairs_as_the_pipeline():
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("Where did Anna fly?", t) for t in TEXTS]
    scores = published(name).predict(pairs, quiet=True)["score"]
    given = [{"text": [a], "text_pair": [b]} for a, b in pairs]
    expected = [pipeline("text-classification", name)(p, truncation=True)["score"] for p in given]
    np.testing.assert_allclose(scores, expected, rtol=1e-3)


def test_embeddings_are_those_of_sentence_transformers_which_opens_them_again(tmp_path):
    from sentence_transformers import SentenceTransformer

    predictor = published(name := "sentence-transformers/all-MiniLM-L6-v2")
    ours = np.array(predictor.predict(TEXTS, quiet=True)["embedding"].to_pylist())
    nn.save_pretrained(tmp_path / "ours", predictor.model, predictor.weights)
    for source in name, str(tmp_path / "ours"):
        np.testing.assert_allclose(
            ours, (peer := SentenceTransformer(source)).encode(TEXTS), atol=1e-5
        )
    peer.save(str(tmp_path / "newest"))
    pairs = Predictor.pretrained(tmp_path / "newest", task="similarity")
    cosines = pairs.predict([(TEXTS[0], text) for text in TEXTS], quiet=True)["score"]
    np.testing.assert_allclose(cosines, ours @ ours[0], atol=1e-5)


def test_entities_are_those_of_the_pipeline():
    found = published(name := "dslim/bert-base-NER").predict(TEXTS, quiet=True)["entities"]
    expected = pipeline("ner", name, aggregation_strategy="first")(TEXTS)
    assert [entity["text"] for entity in found[0].as_py()][:2] == ["Angela Merkel", "Zoë"]
    for ours, theirs in zip(found.to_pylist(), expected, strict=True):
        spans = [(e["entity_group"], e["start"], e["end"]) for e in theirs]
        assert [(e["label"], e["start"], e["end"]) for e in ours] == spans
        np.testing.assert_allclose(
            [e["score"] for e in ours], [e["score"] for e in theirs], atol=1e-3
        )


def test_a_chat_is_written_out_and_answered_as_by_the_pipeline(tmp_path):
    import transformers

    predictor, peer = published(SMOL), pipeline("text-generation", SMOL)
    chat = [{"role": "user", "content": "Répète: 😀 日本語"}]
    prompts = [chat, "Emoji: 😀😀😀", [*chat, {"role": "assistant", "content": "Bien sûr"}]]
    written = predictor.generate(prompts, 14)
    for prompt, ours in zip(prompts, written, strict=True):
        (theirs,) = peer(prompt, max_new_tokens=14, do_sample=False, return_full_text=False)
        assert ours == theirs["generated_text"]
    nn.save_pretrained(tmp_path, predictor.model, predictor.weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    turns = [
        *prompts[2],
        {"role": "user", "content": "Merci"},
        {"role": "assistant", "content": "\nOui"},
    ]
    ids, is_written = ChatTemplate(schema_of(predictor.encoding).text.tokenizer).example(turns)
    assert ids.tolist() == tokenizer.apply_chat_template(turns)["input_ids"]
    assert tokenizer.decode(ids[is_written]) == "Bien sûr<|im_end|>\nOui<|im_end|>"
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == 2


@pytest.mark.parametrize(
    ("name", "beams"), [("google-t5/t5-small", 4), ("google/flan-t5-small", 1)]
)
def test_t5_writes_what_transformers_does(name, beams):
    import transformers

    texts = [f"translate English to German: {text}" for text in ("The café is shut.", "Go!")]
    written = (predictor := published(name)).generate(texts, 20, beams=beams)
    with pytest.warns(
        AxonalWarning, match="2 pieces that this model's vocabulary lacks, such as '{'"
    ):
        data.from_texts({"q": ["a"], "a": ['{"a": 1}']}, "q", "a", encoding=predictor.encoding)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    ids = peer.generate(**inputs, max_new_tokens=20, num_beams=beams)
    assert written == tokenizer.batch_decode(ids, skip_special_tokens=True)
