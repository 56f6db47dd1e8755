"""OpenAI's requests, replies and errors, as far as a model of text can honour them."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pumice.text._model import Prompt
from pumice.text._stream import TextStream

Json: TypeAlias = dict[str, Any]

_MOST_STOPS, _LONGEST_STOP = 16, 1024
_COMPLETION_TOKENS = 16  # OpenAI's default for a completion; a chat has none


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Object(BaseModel):
    """Any member that is neither declared nor listed here is an error, unless it is null."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    # Members that have no bearing on the answer.
    ignored: ClassVar[tuple[str, ...]] = ()
    # Features that are lacking, with the values that ask for none of them. Clients send those unbidden.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    def model_post_init(self, context: Any) -> None:
        for name, value in (self.model_extra or {}).items():
            # As JSON, since to Python `logprobs: 0`, which asks for some, equals false.
            allowed = [json.dumps(neutral) for neutral in self.neutral.get(name, ())]
            if value is not None and name not in self.ignored and json.dumps(value) not in allowed:
                verdict = f"can only be {allowed[0]}" if allowed else "is not supported"
                raise ApiError(400, f"{name[:80]} {verdict}", "unsupported_parameter", name[:80])


class _StreamOptions(_Object):
    include_usage: bool | None = None
    ignored = ("include_obfuscation",)


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any  # the model checks it
    name: str | None = None
    reasoning_content: str | None = None
    neutral: ClassVar = {"tool_calls": ([],), "annotations": ([],)}

    def for_template(self) -> Json:
        message = self.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content, **message}


_Stops: TypeAlias = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]],
    Field(max_length=_MOST_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Request(_Object):
    """What both kinds of request have. Each also knows the form of its reply."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: int | None = None
    stop: _Stops | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    ignored = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
    neutral: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "frequency_penalty": (0, 0.0),
        "presence_penalty": (0, 0.0),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def prompt_for_model(self) -> Prompt:
        raise NotImplementedError

    def text_member(self, text: str) -> Json:
        """How a choice holds its text."""
        raise NotImplementedError

    def opening_member(self) -> Json | None:
        """What a streamed reply starts with, before any text."""
        return None

    def asked_tokens(self) -> int | None:
        return self.max_tokens

    def options(self) -> Json:
        """For `LanguageModel.stream`."""
        options = self.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty", "seed", "stop"})
        top_k = None if self.top_k is None else max(self.top_k, 0)  # other servers take -1 for no limit
        if self.top_p == 0:  # which leaves the likeliest token
            options["top_p"], top_k = None, 1
        return options | {"max_tokens": self.asked_tokens(), "top_k": top_k}


class CompletionRequest(Request):
    prompt: str | list[Any]

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def prompt_for_model(self) -> Prompt:
        prompt = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            [prompt] = prompt
        if isinstance(prompt, list) and not all(type(token) is int for token in prompt):
            raise ApiError(400, "prompt is one text or one list of token ids; send a request for each", param="prompt")
        return prompt

    def text_member(self, text: str) -> Json:
        return {"text": text}

    def options(self) -> Json:
        return super().options() | {"max_tokens": self.max_tokens or _COMPLETION_TOKENS}


class ChatRequest(Request):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: Json | None = None

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def prompt_for_model(self) -> Prompt:
        return [message.for_template() for message in self.messages]

    def text_member(self, text: str) -> Json:
        if self.stream:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def opening_member(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def asked_tokens(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    def options(self) -> Json:
        return super().options() | {"template_variables": self.chat_template_kwargs}


_Kind = TypeVar("_Kind", bound=Request)


def parse(kind: type[_Kind], body: bytes | bytearray) -> _Kind:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"]))
        param = str(fault["loc"][0]) if place else None
        raise ApiError(400, f"{place or 'the body'}: {fault['msg']}", param=param) from None


class Reply:
    """The objects that answer one request."""

    def __init__(self, request: Request, model: str, stream: TextStream) -> None:
        self._request = request
        self._stream = stream
        self._head = {
            "id": f"{request.id_prefix}-{secrets.token_hex(12)}",
            "object": request.chunk_object if request.stream else request.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)

    def whole(self, text: str) -> Json:
        return self._with_choice(self._request.text_member(text), self._stream.finish_reason) | self._usage()

    def first_chunks(self) -> list[Json]:
        opening = self._request.opening_member()
        return [self._with_choice(opening)] if opening else []

    def chunk(self, text: str) -> Json:
        return self._with_choice(self._request.text_member(text))

    def last_chunks(self) -> list[Json]:
        end = self._with_choice(self._request.text_member(""), self._stream.finish_reason)
        return [end, self._head | {"choices": []} | self._usage()] if self._streams_usage else [end]

    def _with_choice(self, member: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, **member, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]} | ({"usage": None} if self._streams_usage else {})

    def _usage(self) -> Json:
        prompt, completion = self._stream.prompt_tokens, len(self._stream.tokens)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": self._stream.cached_tokens}}}
