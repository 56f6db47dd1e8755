"""Ordinary uses of libraries that are written for ONNX Runtime. Nothing here knows of Pumice.

`python ort_users.py NAME FOLDER RESULT` runs one of the functions, and pickles the session's first provider and the
answers. What one run makes up for another, such as a model with random weights, is kept in FOLDER.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCE = "The quick brown fox jumps over the lazy dog."
SENTENCES = ["A cat sat on the mat.", "Compilers turn one language into another, and hardly ever back.", "Yes"]


def has_gpu():
    import onnxruntime

    return onnxruntime.get_device() == "GPU"


def hub_folder(repository, *files):
    """The folder that holds the first of the files, once all are there."""
    return next(iter([Path(hf_hub_download(repository, name)).parent for name in files]))


def minilm():
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "onnx/model.onnx")
    return hub_folder(MINILM, *files)


def page():
    image = Image.new("RGB", (480, 160), "white")
    for line, text in enumerate(["Invoice 2041 for Harbour Mills", "Total due 318.50 by Friday"]):
        ImageDraw.Draw(image).text((20, 30 + 60 * line), text, "black", ImageFont.load_default(28))
    return np.array(image)


def portrait():
    import skimage.data

    return skimage.data.astronaut()


def rapidocr(folder, use_cuda=False):
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"EngineConfig.onnxruntime.use_cuda": use_cuda, "Det.limit_side_len": 160})
    result = engine(page())
    assert "Harbour" in result.txts[0]
    return engine.text_rec.session.session, {
        "text": result.txts,
        "boxes": np.array(result.boxes),
        "scores": np.array(result.scores),
    }


def rapidocr_with_its_gpu_switch(folder):
    return rapidocr(folder, use_cuda=True)


def older_rapidocr_with_its_gpu_switch(folder):
    from rapidocr_onnxruntime import RapidOCR

    engine = RapidOCR(det_use_cuda=True, cls_use_cuda=True, rec_use_cuda=True, det_limit_side_len=160)
    boxes, text, scores = zip(*engine(page())[0], strict=True)
    assert "Harbour" in text[0]
    return engine.text_rec.session.session, {"text": text, "boxes": np.array(boxes), "scores": np.array(scores)}


def magika(folder):
    from magika import Magika

    root = Path(__file__).parents[2]
    engine = Magika()
    results = engine.identify_paths([root / name for name in ("tools/workspace.py", "CMakeLists.txt", "README.md")])
    assert results[0].output.label == "python"
    return engine._onnx_session, {
        "labels": [str(result.output.label) for result in results],
        "scores": np.array([result.score for result in results]),
    }


def nudenet(folder):
    from nudenet import NudeDetector

    detector = NudeDetector()
    found = detector.detect(portrait()[..., ::-1].copy())
    assert "FACE" in found[0]["class"]
    return detector.onnx_session, {
        "boxes": [(item["class"], item["box"]) for item in found],
        "scores": np.array([item["score"] for item in found]),
    }


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    model = TextEmbedding(MINILM, str(folder), specific_model_path=str(minilm()))
    return model.model.model, {"embeddings": np.array(list(model.embed(SENTENCES, batch_size=2)))}


def write_small_u2net(path):
    """U²-Net's weights are not on the hub. This has its form and operators, with fewer and thinner layers."""
    import torch
    from torch import nn
    from torch.nn import functional

    def layer(inputs, dilation=1):
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=dilation, dilation=dilation), nn.BatchNorm2d(8), nn.ReLU())

    def enlarged(x, like):
        return functional.interpolate(x, like.shape[2:], mode="bilinear")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList([layer(3), layer(8), layer(8, 2)])
            self.up = nn.ModuleList([layer(16), layer(16)])
            self.sides = nn.ModuleList(nn.Conv2d(8, 1, 3, padding=1) for _ in range(3))
            self.fuse = nn.Conv2d(3, 1, 1)

        def forward(self, image):
            skips = [self.down[0](image)]
            for down in self.down[1:]:
                skips.append(down(functional.max_pool2d(skips[-1], 2, ceil_mode=True)))
            levels = [skips.pop()]
            for up, skip in zip(self.up, reversed(skips), strict=True):
                levels.append(up(torch.cat([enlarged(levels[-1], skip), skip], 1)) + skip)
            sides = [enlarged(side(level), image) for side, level in zip(self.sides, levels, strict=True)]
            return [x.sigmoid() for x in (self.fuse(torch.cat(sides, 1)), *sides)]

    torch.manual_seed(0)
    torch.onnx.export(Network().eval(), (torch.zeros(1, 3, 320, 320),), path, opset_version=11, dynamo=False)


def rembg(folder):
    os.environ["U2NET_HOME"] = str(folder)
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # importing rembg would spend a minute on matting, which is not used
    from rembg import new_session, remove

    if not (path := folder / "u2net.onnx").exists():
        write_small_u2net(path)
    session = new_session("u2net_custom", model_path=str(path))
    return session.inner_session, {"alpha": remove(portrait(), session=session)[..., 3].astype(np.float32)}


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voices = hub_folder("rhasspy/piper-voices", name, f"{name}.json")
    voice = PiperVoice.load(voices / Path(name).name, use_cuda=has_gpu())
    (chunk,) = voice.synthesize(SENTENCE, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return voice.session, {"audio": chunk.audio_float_array}


def speech(folder):
    """A sentence between two silences, at 16 kHz."""
    from scipy.signal import resample_poly

    if not (path := folder / "speech.npy").exists():
        np.save(path, np.pad(resample_poly(piper(folder)[1]["audio"], 16000, 22050), 16000).astype(np.float32))
    return np.load(path)


def faster_whisper(folder):
    from faster_whisper import vad

    audio = speech(folder)
    spans = vad.get_speech_timestamps(audio)
    assert len(spans) == 1
    model = vad.get_vad_model()
    return model.session, {"spans": spans, "probabilities": model(audio[: len(audio) // 512 * 512].copy())}


def spoken_by_kokoro(folder, file):
    """The session, and the audio from the published file and from a copy whose vocoder is given no phases.

    The vocoder reads the phases of bins that hold only rounding noise, so even ONNX Runtime's waveform changes by a
    quarter with its level of optimisation. The copy reads the magnitudes twice, and is otherwise the same.
    """
    import onnx
    from kokoro_onnx import Kokoro

    published, steady = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}"), folder / file
    if not steady.exists():
        model = onnx.load(published)
        (spectrum,) = [node for node in model.graph.node if node.name == "/decoder/decoder/generator/Concat_3"]
        spectrum.input[1] = spectrum.input[0]
        onnx.save(model, steady)
    # The voices are not on the hub. Each is a table of styles, by the length of the text.
    style = np.random.default_rng(2).normal(0, 0.1, 256).astype(np.float32)
    np.savez(folder / "voices.npz", someone=np.broadcast_to(style, (510, 1, 256)))
    engines = [Kokoro(str(path), str(folder / "voices.npz")) for path in (published, steady)]
    audios = [engine.create("Good morning.", "someone", trim=False)[0] for engine in engines]
    assert np.isfinite(audios[0]).all() and audios[0].any()
    return engines[0].sess, *audios


def kokoro(folder):
    session, published, steady = spoken_by_kokoro(folder, "model.onnx")
    return session, {"samples": len(published), "steady audio": steady}


def quantized_kokoro(folder):
    """One activation that rounds the other way grows through twelve layers, so only the length and timbre are fixed."""
    from scipy.signal import stft

    session, published, steady = spoken_by_kokoro(folder, "model_quantized.onnx")
    loudness_by_frequency = np.cbrt(np.abs(stft(steady, nperseg=256)[2])).mean(axis=1)
    return session, {"samples": np.array(len(published)), "timbre": loudness_by_frequency}


def first_provider():
    import onnxruntime

    return onnxruntime.get_available_providers()[0] if has_gpu() else "CPUExecutionProvider"


def optimum_encoder(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(minilm(), subfolder="onnx", provider=first_provider())
    tokens = AutoTokenizer.from_pretrained(minilm())(SENTENCES, padding=True, return_tensors="pt")
    answers = {"states": model(**tokens).last_hidden_state.numpy()}
    model.use_io_binding = True
    return model.session, {**answers, "bound states": model(**tokens).last_hidden_state.numpy()}


def generated(model, **inputs):
    """The tokens and their scores, without I/O binding and with it."""
    import torch

    answers = {}
    for name, is_bound in {"plain": False, "bound": True}.items():
        model.use_io_binding = is_bound
        result = model.generate(**inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        answers |= {f"{name} tokens": result.sequences.tolist(), f"{name} logits": torch.stack(result.logits).numpy()}
    return answers


def optimum_language_models(folder):
    """Optimum exports these itself, and checks each export by running it."""
    import torch
    import transformers
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM

    torch.manual_seed(0)
    llama = transformers.LlamaConfig(100, 64, 96, 2, 4, 2, pad_token_id=0)
    t5 = transformers.T5Config(100, 64, 16, 96, 2, num_heads=4, decoder_start_token_id=0)
    transformers.LlamaForCausalLM(llama).save_pretrained(folder / "llama")
    transformers.T5ForConditionalGeneration(t5).save_pretrained(folder / "t5")
    decoder = ORTModelForCausalLM.from_pretrained(folder / "llama", export=True, provider=first_provider())
    translator = ORTModelForSeq2SeqLM.from_pretrained(folder / "t5", export=True, provider=first_provider())

    tokens = torch.tensor([[0, 0, 5, 9, 31], [7, 3, 88, 41, 12]])
    return decoder.session, {
        f"{name} {key}": value
        for name, model in {"llama": decoder, "t5": translator}.items()
        for key, value in generated(model, input_ids=tokens, attention_mask=(tokens > 0).long()).items()
    }


def optimum_whisper(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import WhisperFeatureExtractor, WhisperTokenizerFast

    settings = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    files = hub_folder("Xenova/whisper-tiny", *settings, "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(files, subfolder="onnx", provider=first_provider())
    features = WhisperFeatureExtractor()(speech(folder), sampling_rate=16000, return_tensors="pt").input_features
    text = WhisperTokenizerFast.from_pretrained(files).decode(model.generate(features, language="en")[0], True)
    assert "fox" in text
    return model.encoder.session, {"text": text}


if __name__ == "__main__":
    name, folder, result = sys.argv[1:]
    session, answers = globals()[name](Path(folder))
    Path(result).write_bytes(pickle.dumps((type(session).__module__, session.get_providers()[0], answers)))
