"""Finds the lines of a text that are closest in meaning to a query, with all-MiniLM-L6-v2 from Hugging Face.

./dev exec python examples/semantic_search.py "What should I cook tonight?"
./dev exec python examples/semantic_search.py "How do I pick a GPU?" --file docs/python.md
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import pumice

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
BATCH = 32
SAMPLE_LINES = [
    "The train to the coast leaves every hour from platform four.",
    "Simmer the lentils with onion and cumin for a quick supper.",
    "A light stone that floats is formed when frothy lava cools.",
    "The central bank left interest rates unchanged.",
    "Our goalkeeper saved two penalties in the final.",
    "Restart the router if the connection keeps dropping.",
    "Heavy rain and strong winds are expected tomorrow.",
    "Kittens sleep for most of the day.",
]


class Embedder:
    def __init__(self, device: str | None) -> None:
        self.model = pumice.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), device)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def embed(self, texts: list[str]) -> NDArray[np.float64]:
        """A unit vector for each text: the mean of its tokens' states."""
        tokens = self.tokenizer.encode_batch(texts)
        mask = np.array([text.attention_mask for text in tokens])
        states = self.model.run(
            input_ids=[text.ids for text in tokens],
            attention_mask=mask,
            token_type_ids=[text.type_ids for text in tokens],
        )["last_hidden_state"]
        sums = (states * mask[:, :, None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def search(query: str, lines: list[str], device: str | None) -> list[tuple[float, str]]:
    """Every line with its cosine similarity to the query, best first."""
    embedder = Embedder(device)
    vectors = np.concatenate([embedder.embed(lines[first : first + BATCH]) for first in range(0, len(lines), BATCH)])
    return sorted(zip(vectors @ embedder.embed([query])[0], lines, strict=True), reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("--file", type=Path, help="a UTF-8 text to search; by default a few sample lines")
    parser.add_argument("--top", type=int, default=3, help="how many lines to show")
    parser.add_argument("--device", help="a URI from `pumice devices`")
    arguments = parser.parse_args()
    try:
        lines = arguments.file.read_text(encoding="utf-8-sig").splitlines() if arguments.file else SAMPLE_LINES
        lines = [line.strip() for line in lines if line.strip()]
        if not lines:
            sys.exit(f"{arguments.file} has no text")
        for similarity, line in search(arguments.query, lines, arguments.device)[: arguments.top]:
            print(f"{similarity:5.2f}  {line}")
    except UnicodeDecodeError:
        sys.exit(f"{arguments.file} is not UTF-8 text")
    except (OSError, pumice.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
