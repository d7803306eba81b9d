"""How fast text becomes tokens, beside the tokenizer's own batch speed on the same documents.

    python benchmarks/data.py HuggingFaceTB/SmolLM2-135M --megabytes 100

The corpus is JSON Lines made from the built-in text, in a temporary folder with a token cache of its own.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import tokenizers

from dropless.data import load_tokenizer, open_data
from dropless.data.builtin import builtin_files, read_builtin


def documents(characters):
    for piece in read_builtin(builtin_files()[0]):
        yield from (piece.text[at : at + characters] for at in range(0, len(piece.text), characters))


def write_corpus(path, texts, megabytes):
    """Returns the number of records."""
    size = records = 0
    with path.open("w") as file:
        while size < megabytes * 1e6:
            text = texts[records % len(texts)]
            file.write(json.dumps({"text": text}) + "\n")
            size, records = size + len(text), records + 1
    return records


def one_round(tokenizer, texts, megabytes):
    """Seconds to prepare a new corpus, and seconds for the tokenizer alone on its documents."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DROPLESS_CACHE"] = folder
        corpus = Path(folder, "corpus.jsonl")
        records = write_corpus(corpus, texts, megabytes)
        start = time.perf_counter()
        open_data(str(corpus), tokenizer, seq_len=2048, vocab_size=tokenizer.vocab_size).streams[0].count()
        ours = time.perf_counter() - start
        tokenizer.save(folder)
        backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    endless, count = itertools.cycle(texts), 2_000_000 * len(texts) // sum(map(len, texts))
    start = time.perf_counter()
    for at in range(0, records, count):
        backend.encode_batch_fast(list(itertools.islice(endless, min(count, records - at))), add_special_tokens=False)
    return ours, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", help="a folder or hub name")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--characters", type=int, default=2000, help="in a document")
    parser.add_argument("--rounds", type=int, default=1, help="more of them even out a machine whose speed drifts")
    args = parser.parse_args()
    texts = list(documents(args.characters))
    rounds = [one_round(load_tokenizer(args.tokenizer), texts, args.megabytes) for _ in range(args.rounds)]
    ours, theirs = map(statistics.mean, zip(*rounds, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{args.megabytes} MB in {ours:.1f} s, peak memory {peak:.0f} MiB")
    print(f"{theirs / ours:.0%} of encode_batch_fast's speed; by round:", *(f"{b / a:.0%}" for a, b in rounds))


if __name__ == "__main__":
    main()
