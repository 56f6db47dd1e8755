"""Writes down the speech in a recording, with Whisper-tiny as optimum exports it.

./dev exec python examples/transcribe.py recording.wav
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import WhisperFeatureExtractor, WhisperTokenizerFast

import pumice

REPOSITORY = "Xenova/whisper-tiny"
RATE, SECONDS = 16000, 30  # what the model hears at once
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def load_models(device: str | None) -> tuple[pumice.Model, pumice.Model]:
    encoder = pumice.load(hf_hub_download(REPOSITORY, "onnx/encoder_model.onnx"), device, outputs=["last_hidden_state"])
    path = hf_hub_download(REPOSITORY, "onnx/decoder_model_merged.onnx")
    return encoder, pumice.load(path, device, outputs=["logits"], state={"present.*": "past_key_values.*"})


def read_features(path: Path) -> Iterator[NDArray[np.float32]]:
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(axis=1)
    mono -= mono.mean()
    mono = resample_poly(mono / (np.abs(mono).max() or 1), RATE, rate)
    extract = WhisperFeatureExtractor()
    for start in range(0, len(mono), RATE * SECONDS):
        yield extract(mono[start : start + RATE * SECONDS], sampling_rate=RATE, return_tensors="np").input_features


def decode(decoder: pumice.Model, heard: Any, prompt: list[int]) -> list[int]:
    """The first call fills both caches. Later ones extend the text's, and leave the recording's as it is."""
    settings = json.loads(Path(hf_hub_download(REPOSITORY, "generation_config.json")).read_text())
    decoder.reset_state()
    tokens: list[int] = []
    while len(prompt) + len(tokens) < settings["max_length"]:
        logits = decoder(
            input_ids=[tokens[-1:] or prompt], encoder_hidden_states=heard, use_cache_branch=[bool(tokens)]
        )
        scores = logits[0, -1].numpy()
        scores[settings["suppress_tokens"]] = -np.inf
        if (token := int(scores.argmax())) == settings["eos_token_id"]:
            break
        tokens.append(token)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes down the English speech in a recording.")
    parser.add_argument("recording", type=Path, help="a WAV file")
    parser.add_argument("--device", help="a device URI; by default the best GPU, or else the CPU")
    arguments = parser.parse_args()

    tokenizer = WhisperTokenizerFast.from_pretrained(REPOSITORY, clean_up_tokenization_spaces=False)
    encoder, decoder = load_models(arguments.device)
    for features in read_features(arguments.recording):
        tokens = decode(decoder, encoder(features), tokenizer.convert_tokens_to_ids(PROMPT))
        print(tokenizer.decode(tokens, skip_special_tokens=True).strip(), flush=True)


if __name__ == "__main__":
    main()
