"""Embeds the lines of a text on a Ray cluster, with all-MiniLM-L6-v2 from Hugging Face. It needs pumice[ray].

python examples/embed_with_ray.py README.md embeddings.npy
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from pumice.ray import Predictor

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
BATCH = 16

Batch = Mapping[str, Any]


def tokenize(tokenizer: Tokenizer, batch: Batch) -> Batch:
    tokens = tokenizer.encode_batch(list(batch["text"]))
    return {
        "input_ids": np.array([text.ids for text in tokens]),
        "attention_mask": np.array([text.attention_mask for text in tokens]),
        "token_type_ids": np.array([text.type_ids for text in tokens]),
    }


def pool(outputs: Batch, inputs: Batch) -> Batch:
    """A unit vector for each text: the mean of its tokens' states."""
    sums = (outputs["last_hidden_state"] * inputs["attention_mask"][:, :, None].astype(np.float32)).sum(axis=1)
    return {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def embed(texts: list[str], workers: int, predictor: type[Predictor] = Predictor) -> list[dict[str, Any]]:
    """A row for each text, in their order. Only this process downloads anything."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    model = ray.put(Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")).read_bytes())

    rows = [{"line": number, "text": text} for number, text in enumerate(texts)]
    embedded = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // BATCH)).map_batches(
        predictor,
        fn_constructor_args=[model],
        fn_constructor_kwargs={
            "preprocess": functools.partial(tokenize, tokenizer),
            "postprocess": pool,
            "keep_columns": ["line"],
        },
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=BATCH,
    )
    return sorted(embedded.take_all(), key=lambda row: row["line"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", type=Path, help="a .npy file, which gets a row for each line")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if not (lines := arguments.text.read_text(encoding="utf-8-sig").splitlines()):
        parser.error(f"{arguments.text} has no text")
    ray.init(include_dashboard=False)  # joins the cluster that RAY_ADDRESS names, or else starts one here
    np.save(arguments.output, [row["embedding"] for row in embed(lines, arguments.workers)])


if __name__ == "__main__":
    main()
