"""How fast text becomes tokens, beside the tokenizer's own batch speed on the same documents.

    python benchmarks/data.py HuggingFaceTB/SmolLM2-135M --megabytes 100

The corpus is JSON Lines made from the built-in text, in a temporary folder with a token cache of its own.
"""

import argparse
import itertools
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import tokenizers

from dropless.data import load_tokenizer, open_data
from dropless.data.builtin import builtin_files, read_builtin


def documents(characters):
    for piece in read_builtin(builtin_files()[0]):
        yield from (piece.text[at : at + characters] for at in range(0, len(piece.text), characters))


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", help="a folder or hub name")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--characters", type=int, default=2000, help="in a document")
    args = parser.parse_args()
    tokenizer = load_tokenizer(args.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DROPLESS_CACHE"] = folder
        corpus, size, records = Path(folder, "corpus.jsonl"), 0, 0
        with corpus.open("w") as file:
            for text in itertools.cycle(documents(args.characters)):
                file.write(json.dumps({"text": text}) + "\n")
                records += 1
                if (size := size + len(text)) >= args.megabytes * 1e6:
                    break

        def prepare():
            open_data(str(corpus), tokenizer, seq_len=2048, vocab_size=tokenizer.vocab_size).streams[0].count()

        wall, cpu = timed(prepare)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        tokenizer.save(folder)
        backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    texts, count = itertools.cycle(list(documents(args.characters))), 2_000_000 // args.characters

    def encode():
        for at in range(0, records, count):
            backend.encode_batch_fast(list(itertools.islice(texts, min(count, records - at))), add_special_tokens=False)

    own_wall, own_cpu = timed(encode)
    print(f"{size / 1e6:.0f} MB in {wall:.1f} s ({cpu:.1f} CPU s), peak memory {peak:.0f} MiB")
    print(f"{own_wall / wall:.0%} of encode_batch_fast's speed ({own_cpu / cpu:.0%} by CPU time)")


if __name__ == "__main__":
    main()
