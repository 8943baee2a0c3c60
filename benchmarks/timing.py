"""What the benchmarks share."""

import time

import numpy as np


def fastest(functions, rounds=3):
    """Each function's least time in seconds. They take turns, so that a busy moment does not fall on one alone."""
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
            time.sleep(0.2)  # let one library's threads stop spinning before another's start
    return {name: min(found) for name, found in times.items()}


def write_vectors(path, size, width):
    """A binary word2vec file of random vectors. Returns its words and vectors."""
    words = [f"w{number}" for number in range(size)]
    vectors = np.random.default_rng(0).standard_normal((size, width), np.float32)
    with path.open("wb") as file:
        file.write(f"{size} {width}\n".encode())
        file.writelines(word.encode() + b" " + row.tobytes() for word, row in zip(words, vectors, strict=True))
    return words, vectors


def zipf_text(words, count):
    """`count` words with the frequencies of natural text, in records of 25."""
    weights = 1 / np.arange(1, len(words) + 1)
    drawn = np.random.default_rng(1).choice(len(words), (count // 25, 25), p=weights / weights.sum())
    return [" ".join(words[number] for number in record) for record in drawn]
