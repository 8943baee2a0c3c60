import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from privlens import PrivlensError
from privlens.mechanisms import vector_files
from privlens.mechanisms.vector_files import read_vectors

WORDS, VECTORS = ["cat", "1990", "für"], np.array([[1, -2.5, 0], [0.125, 3, 1e-3], [4, 5, 6]], np.float32)
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, VECTORS, strict=True))


def binary(vectors=VECTORS, end=b"\n"):
    return b"3 3\n" + b"".join(w.encode() + b" " + row.tobytes() + end for w, row in zip(WORDS, vectors, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        GLOVE.encode(),
        f"3 3\n{GLOVE}".encode(),
        ("3 3\n" + GLOVE.replace("\n", " \n")).encode(),
        binary(),
        binary(end=b""),
        gzip.compress(binary(), mtime=0),
        GLOVE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        GLOVE.replace(" ", "\t").rstrip().encode("utf-16"),
        GLOVE.replace("ü", "u\u0308").encode(),
        f". . . 7 7 7\n{GLOVE}at name@example.org 8 8 8\n\x85 9 9 9\n1\u00a01/2 9 9 9\ncat 0 0 0\n".encode(),
    ],
    ids="glove word2vec fasttext binary packed gzip windows utf-16 decomposed spaces-in-tokens".split(),  # noqa: SIM905
)
def test_every_format_gives_the_same_vectors(content, tmp_path):
    (tmp_path / "v").write_bytes(content)
    words, vectors = read_vectors(tmp_path / "v")
    assert words == WORDS and np.array_equal(vectors, VECTORS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{GLOVE}dog 1 2\n", "line 4"),
        (f"dog 1 2\n{GLOVE}", "line 1"),
        (f"{GLOVE}dog 1 2 3 4\n", "line 4"),
        (f"{GLOVE}\ndog 1 nan 3\n", "line 5.*NaN"),
        (f"{GLOVE}u.s. 1 1e99 3\n", "line 4.*infinite"),
        (f"{GLOVE}dog 1 two 3\n", "line 4"),
        (f"{GLOVE}dog 1 2 -", "line 4"),
        (f"5 3\n{GLOVE}", "cut short after line 4"),
        (f"2 3\n{GLOVE}", "line 4"),
        (binary()[:-6], "line 4.*cut short"),
        (binary(VECTORS * np.float32([[1], [np.nan], [1]])), "line 3.*NaN"),
        (gzip.compress(GLOVE.encode(), mtime=0)[:-12], "cut short"),
        (b"\x80\x04\x95\x00\x00", "not a GloVe"),
        ("", "0 words"),
        ("just\nsome\nwords\n", "line 1"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(content, message, tmp_path):
    (tmp_path / "v").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(PrivlensError, match=message):
        read_vectors(tmp_path / "v")


def test_a_file_is_parsed_once_unless_it_or_its_cache_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    parsed, parse, file = [], vector_files._parse, tmp_path / "v"
    monkeypatch.setattr(vector_files, "_parse", lambda path: parsed.append(path) or parse(path))
    file.write_text(GLOVE)
    read_vectors(file), read_vectors(file)
    assert len(parsed) == 1
    (entry,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("vectors.npy")
    entry.write_bytes(entry.read_bytes()[:-1] + b"\x01")
    assert np.array_equal(read_vectors(file)[1], VECTORS) and len(parsed) == 2
    file.write_text(GLOVE.replace("cat", "dog"))
    assert read_vectors(file)[0][0] == "dog"
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # not a folder, so nothing can be cached
    assert read_vectors(file)[0][0] == "dog"
