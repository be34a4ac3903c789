"""Whatever a file holds, the answer is a program or one of our own errors."""

import json
import random
import zipfile
from collections import Counter

from graphlathe.archive import validate
from graphlathe.archive.reader import read
from graphlathe.errors import GraphlatheError
from tests.archive.files import CONSTANTS, GRAPH, SAMPLES, WEIGHTS, ordinary, pack

CODE = "open('touched', 'w')"
VALUES = [
    *(None, True, 0, -1, 1, 2**31, 2**63, 10**30, 0.5, float("nan"), [], {}, [[]], [None]),
    *("", "x", "\0", "\ud800", "a" * 5000, "[1, null]", "[1, {}]", "torch.save", "u1"),
    *(CODE, f"a={CODE}", f"' + str({CODE}) + '", f'" + str({CODE}) + "', f"a\n{CODE}\n"),
]


def outcome(opener, path):
    try:
        loaded = opener(path)
    except GraphlatheError as error:
        assert len(str(error).encode()) < 1500
        return "refused", None
    return "accepted", loaded


def places(value):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate(text, rng):
    document = json.loads(text)
    spots = list(places(document))
    holder, key = rng.choice(spots)
    other, other_key = rng.choice(spots)
    match rng.randrange(5):
        case 0:
            del holder[key]
        case 1:
            holder[key] = json.loads(json.dumps(other[other_key]))
        case 2 if isinstance(holder[key], str) and holder[key].startswith("[1,"):
            holder[key] = mutate(holder[key], rng).decode()
        case 2 | 3 if isinstance(holder[key], str):  # a name changes everywhere at once
            new = rng.choice([value for value in VALUES if isinstance(value, str)])
            return json.dumps(document).replace(json.dumps(holder[key]), json.dumps(new)).encode()
        case _:
            holder[key] = rng.choice(VALUES)
    return json.dumps(document).encode()


def scramble(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        # Half of the changes hit the end, where a zip keeps its table of contents.
        start = rng.choice([0, max(0, len(data) - 1200)])
        data[rng.randrange(start, len(data))] = rng.choice([0, 255, rng.randrange(256)])
    return data


def test_changed_json(tmp_path, monkeypatch, rounds=800, seed=0):
    monkeypatch.chdir(tmp_path)
    rng, seen = random.Random(seed), Counter()
    for _ in range(rounds):
        entries = ordinary()
        entry = rng.choice([GRAPH] * 6 + [WEIGHTS, CONSTANTS])
        entries[entry] = mutate(entries[entry], rng)
        path = pack(entries, tmp_path / "a.pt2")
        verdict, _ = outcome(validate, path)
        seen[verdict] += 1
        if verdict == "accepted" and (loaded := outcome(read, path)[1]):
            try:
                args, kwargs = loaded.program.example_inputs
                loaded.program.module()(*args, **kwargs)
                seen["ran"] += 1
            except Exception:  # a changed program may well be a broken one
                seen["broken"] += 1
    assert not (tmp_path / "touched").exists()
    assert min(seen["refused"], seen["ran"]) > rounds // 20


def test_changed_bytes(tmp_path, rounds=500, seed=0):
    rng, seen = random.Random(seed), Counter()
    for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED:
        data = pack(ordinary(), tmp_path / "a.pt2", method=method).read_bytes()
        for _ in range(rounds):
            (tmp_path / "b.pt2").write_bytes(scramble(data, rng))
            seen[outcome(validate, tmp_path / "b.pt2")[0]] += 1
    assert min(seen["refused"], seen["accepted"]) > rounds // 20


def test_changed_sample_inputs(tmp_path, rounds=60, seed=0):
    rng, seen = random.Random(seed), Counter()
    for _ in range(rounds):
        entries = ordinary()
        entries[SAMPLES] = scramble(entries[SAMPLES], rng)
        seen[outcome(read, pack(entries, tmp_path / "a.pt2"))[0]] += 1
    assert seen["refused"] > rounds // 20
