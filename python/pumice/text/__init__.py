"""Language models by text: each with its own tokenizer, chat template, stop tokens and sampling defaults."""

from pumice.text._extra import needing_the_extra

with needing_the_extra():
    from pumice.text._model import LanguageModel, load
    from pumice.text._stream import TextStream

__all__ = ["LanguageModel", "TextStream", "load"]
