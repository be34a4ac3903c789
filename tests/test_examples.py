"""The examples, on tiny models with random weights, against transformers' own answers."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import graphlathe
from examples import embeddings, generation, hugging_face
from graphlathe.archive.samples import load_inputs

WORDS = ["?", "the", "cat", "sleeps", "a", "kitten", *(f"w{number}" for number in range(58))]
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.3}


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(graphlathe, "optimize", partial(graphlathe.optimize, tuning_seconds=0))
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    made.save_pretrained("tiny")
    return made


@pytest.fixture
def llama(tokenizer):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2))
    model.save_pretrained("tiny")
    return model.eval()


def test_embeddings(tokenizer, capsys):
    transformers.BertModel(transformers.BertConfig(**SMALL)).save_pretrained("tiny")
    embeddings.main("tiny")
    lines = [line.split(" ", 1) for line in capsys.readouterr().out.splitlines()]
    tokens = tokenizer([text for _, text in lines], padding=True, return_tensors="pt")
    vectors = embeddings.Embedder("tiny")(tokens["input_ids"], tokens["attention_mask"])
    expected = (vectors @ vectors[0]).tolist()
    assert [float(likeness) for likeness, _ in lines] == pytest.approx(expected, abs=1e-3)


def test_generation(tokenizer, llama, capsys):
    generation.main("tiny")
    tokens = tokenizer.encode("the cat")
    for _ in range(20):
        tokens.append(int(llama(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert capsys.readouterr().out.strip() == tokenizer.decode(tokens)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch cannot trace that file again")
def test_a_hugging_face_export(llama, capsys):
    hugging_face.main("tiny")
    expected = llama(torch.tensor([[1, 2, 3]])).logits[0, -1].argmax()
    assert capsys.readouterr().out.strip() == f"next token {expected}, 3 cached"

    # As on a worker, which never imports what a file names.
    script = (
        "import sys, graphlathe; sys.modules['transformers'] = None\n"
        "graphlathe.optimize('model.pt2', 'out.pt2', inputs='inputs.pt', tuning_seconds=0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    call = torch.load("inputs.pt", weights_only=False)
    assert torch.export.load("out.pt2").module()(**call).logits[0, -1].argmax() == expected


def test_saved_tokenizer_outputs_and_caches_are_read_as_dicts(tokenizer, llama):
    tokens = tokenizer(["the cat"], return_tensors="pt")
    cache = llama(tokens["input_ids"], use_cache=True).cache
    torch.save([tokens, {"cache": cache}], "inputs.pt")
    (_, first), (_, second) = load_inputs("inputs.pt")
    assert type(first) is dict and first["input_ids"].tolist() == [[1, 2]]
    assert torch.equal(second["cache"]["value_cache"][0], cache.layers[0].values)
