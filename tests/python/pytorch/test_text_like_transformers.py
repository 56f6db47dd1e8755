"""`pumice.text` reads the same ids as transformers, and generates the same ones."""

import pytest
import torch
import transformers

import pumice.text
from bench.llama_agreement import REPOSITORY, TEXTS
from text_models import user, write_model

TEMPLATE = """{{ bos_token }}
{% if tools is not none %}{{ raise_exception("no tools") }}{% endif %}
{% for message in messages %}
    {% if loop.first and message.role == "system" %}
{{ message | tojson }}
        {% continue %}
    {% endif %}
<|im_start|>{{ message.role }}
    {% generation %}{{ message.content.split("</think>")[-1] | trim + eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{% endif %}
"""
CONVERSATIONS = [
    *(user(text) for text in TEXTS if "<|" not in text),
    [{"role": "system", "content": "é <b>"}, *user(" a "), {"role": "assistant", "content": "x</think>y"}, *user("")],
]


def assert_is_like_transformers(source, device, tokens):
    model = pumice.text.load(source, device, precision="f32")
    # This class follows tokenizer.json. AutoTokenizer would put GPT-2's pre-tokenizer in place of SmolLM2's own.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    for messages in CONVERSATIONS:
        assert (
            model.encode(messages) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )

    question = user("Tell me about volcanoes, and why pumice floats.")
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = network.generate(**inputs, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :].tolist()
    stream = model.stream(question, tokens)
    assert "".join(stream) == tokenizer.decode(expected)
    assert stream.tokens == expected and len(expected) == tokens


def test_a_tiny_model_is_like_transformers(tmp_path):
    settings = {"chat_template": TEMPLATE, "bos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    assert_is_like_transformers(write_model(tmp_path, **settings), "cpu", 16)


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
def test_smollm2_gives_the_64_tokens_of_transformers(device):
    assert_is_like_transformers(REPOSITORY, device, 64)
