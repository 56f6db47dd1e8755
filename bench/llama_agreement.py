"""Token ids and perplexity beside llama.cpp's, on GGUF files that its own quantiser makes from SmolLM2.

The exit status is 1 if any ids differ, or a perplexity is further than 1% from llama.cpp's.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROSE = Path(__file__).parent.parent / "LICENSE"
_CHUNK = 128
_TOLERANCE = 0.01

TEXTS = (
    "Pumice floats, doesn't it? I'LL say it's 90% air: 1234567 pores in 3.5 cm³.",
    "Der Bimsstein schwimmt größtenteils. La pierre ponce flotte sur l'eau, ça étonne. Đá bọt nổi trên mặt nước.",
    "Пемза плавает в воде. Η ελαφρόπετρα επιπλέει.",  # noqa: RUF001
    "浮石能浮在水面上。軽石は水に浮きます。부석은 물에 뜬다.",
    "الخفاف يطفو على الماء ١٢٣٤. אבן ספוג צפה על המים.",
    "झांवा पानी पर तैरता है। หินพัมมิซลอยน้ำได้ ፑሚስ",
    "🌋🪨 👩‍👩‍👧 🇮🇸 e\u0301 ﬁ \u00a0\u2003 ∑x² ≤ ∞",
    "def f(x):\r\n\tif x:\n        return {'a': [1, 22, 333]}   \n\n\n  # done  ",
    "  <|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
)

_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _with_adjacent_pairs(weight: NDArray[Any], heads: int) -> NDArray[Any]:
    """A GGUF Llama rotates neighbouring rows of a head together, where transformers pairs its two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_gguf(folder: Path, path: Path) -> None:
    """Converts a Llama with SmolLM's kind of tokenizer to F16."""
    import gguf
    import ml_dtypes  # noqa: F401 (NumPy learns bf16 from it)
    from safetensors.numpy import load_file

    config, tokenizer = _read_json(folder / "config.json"), _read_json(folder / "tokenizer.json")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(folder / "tokenizer_config.json")["chat_template"])

    weights = load_file(folder / "model.safetensors")
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
    if not config["tie_word_embeddings"]:
        names["lm_head"] = "output"
    for layer in range(config["num_hidden_layers"]):
        names |= {f"model.layers.{layer}.{old}": f"blk.{layer}.{new}" for old, new in _LAYER_NAMES.items()}
    rotated_heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    for old, new in names.items():
        weight = weights[f"{old}.weight"].astype(np.float32)
        if heads := rotated_heads.get(new.rpartition(".")[2]):
            weight = _with_adjacent_pairs(weight, heads)
        writer.add_tensor(f"{new}.weight", weight.astype(np.float16) if weight.ndim == 2 else weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _output_of(*command: object, text: str = "") -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, input=text.encode(), capture_output=True, check=True)
    return (result.stdout + result.stderr).decode(errors="replace")


def model_file(programs: Path, folder: Path, kind: str) -> Path:
    """SmolLM2 in one of `llama-quantize`'s types. It is made if `folder` does not have it yet."""
    path = folder / f"smollm2-135m-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "f16":
            from huggingface_hub import snapshot_download

            write_gguf(Path(snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])), partial)
        else:
            _output_of(programs / "llama-quantize", model_file(programs, folder, "f16"), partial, kind)
        partial.rename(path)
    return path


def peer_ids(programs: Path, path: Path, text: str) -> list[int]:
    options = "--stdin", "--ids", "--no-escape", "--log-disable"
    return json.loads(_output_of(programs / "llama-tokenize", "-m", path, *options, text=text).splitlines()[0])


def peer_perplexity(programs: Path, path: Path, text: str, chunks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "text")).write_bytes(text.encode())
        options = "-c", _CHUNK, "-b", _CHUNK, "--chunks", chunks, "--no-escape", "--no-warmup", "-ngl", 0
        output = _output_of(programs / "llama-perplexity", "-m", path, "-f", source, *options)
    [figure] = re.findall(r"Final estimate: PPL = ([\d.]+)", output)
    return float(figure)


def perplexity(path: Path, device: str | None, ids: list[int], chunks: int) -> float:
    """As llama.cpp reckons it: each chunk is a text of its own, and only its second half is scored."""
    import pumice

    model = pumice.load(path, device)
    rows = np.array(ids[: chunks * _CHUNK]).reshape(chunks, _CHUNK)
    losses, seen = [], 0
    for position in range(_CHUNK // 2 + 1, _CHUNK):
        logits = model.run({"input_ids": rows[:, seen:position]})["logits"].astype(np.float64)
        losses.append(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(chunks), rows[:, position]])
        seen = position
    return float(np.exp(np.mean(losses)))


def main() -> None:
    from pumice.text import _gguf

    parser = argparse.ArgumentParser("python -m bench.llama_agreement", description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama-quantize, llama-tokenize and llama-perplexity")
    parser.add_argument("--models", type=Path, default=Path(__file__).parent / "exports", help="where files are kept")
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0", "q4_0", "q4_k_m"])
    parser.add_argument("--chunks", type=int, default=16, help=f"how many times {_CHUNK} tokens to score")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    arguments.models.mkdir(parents=True, exist_ok=True)
    prose = _PROSE.read_text(encoding="utf-8")
    texts, agrees = (*TEXTS, prose), True
    print("| Type | Texts with the same ids | Perplexity | llama.cpp's | Difference |\n|---|---|---|---|---|")
    for kind in arguments.types:
        path = model_file(arguments.programs, arguments.models, kind)
        tokenizer = _gguf.read(path).tokenizer
        same = sum(tokenizer.encode(text) == peer_ids(arguments.programs, path, text) for text in texts)
        ours = perplexity(path, arguments.device, tokenizer.encode(prose), arguments.chunks)
        theirs = peer_perplexity(arguments.programs, path, prose, arguments.chunks)
        print(f"| {kind} | {same} of {len(texts)} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} |", flush=True)
        agrees &= same == len(texts) and abs(ours / theirs - 1) <= _TOLERANCE
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
