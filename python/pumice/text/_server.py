"""`pumice serve`: OpenAI's API over HTTP."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import socket
import time
from collections.abc import AsyncIterator, Sequence

import fastapi
import uvicorn
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pumice._errors import InputError
from pumice.text import _access
from pumice.text._model import LanguageModel
from pumice.text._protocol import ApiError, ChatRequest, CompletionRequest, Json, Reply, Request, parse
from pumice.text._service import Answer, Service
from pumice.text._terminal import tell

_MOST_BODY_MIB = 4
_SECONDS_FOR_BODY = 30
_SECONDS_FOR_SHUTDOWN = 2


async def _read_body(http: fastapi.Request) -> bytearray:
    def check_size(size: int) -> None:
        if size > _MOST_BODY_MIB << 20:
            raise ApiError(413, f"a request may have {_MOST_BODY_MIB} MiB at most", "request_too_large")

    check_size(int(http.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        check_size(len(body))
    return body


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _events(answer: Answer, reply: Reply) -> AsyncIterator[str]:
    try:
        for chunk in reply.first_chunks():
            yield _event(chunk)
        async for text in answer.texts():
            yield _event(reply.chunk(text))
            await asyncio.sleep(0)  # or a backlog would keep the loop from others, and from seeing this client leave
        yield "".join(map(_event, reply.last_chunks())) + "data: [DONE]\n\n"
    except ApiError as error:
        yield _event(error.body)


async def _error_response(http: fastapi.Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.scope['path'][:80]}")
    assert isinstance(error, ApiError)
    return JSONResponse(error.body, error.status, headers)


class _Api:
    def __init__(self, service: Service, names: Sequence[str], context: int, api_key: str | None) -> None:
        self._service = service
        self._names = names
        self._api_key = api_key
        self._card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "pumice"}
        self._card["max_model_len"] = context
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop does not keep its tasks alive

    def application(self) -> fastapi.FastAPI:
        application = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(self._admit)])
        application.add_exception_handler(ApiError, _error_response)
        application.add_exception_handler(HTTPException, _error_response)
        application.get("/v1/models")(self._list_models)
        application.get("/v1/models/{name:path}")(self._show_model)
        application.post("/v1/completions")(self._complete)
        application.post("/v1/chat/completions")(self._chat)
        return application

    async def _admit(self, http: fastapi.Request) -> None:
        _access.check(http.headers, self._api_key)

    async def _list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def _show_model(self, name: str) -> Response:
        self._check_name(name)
        return JSONResponse(self._card)

    async def _complete(self, http: fastapi.Request) -> Response:
        return await self._answer(http, CompletionRequest)

    async def _chat(self, http: fastapi.Request) -> Response:
        return await self._answer(http, ChatRequest)

    def _check_name(self, name: str | None) -> None:
        if name and name not in self._names:
            message = f"the model here is {self._names[0]!r}, not {name[:80]!r}"
            raise ApiError(404, message, "model_not_found", "model")

    async def _answer(self, http: fastapi.Request, kind: type[Request]) -> Response:
        try:
            request = parse(kind, await asyncio.wait_for(_read_body(http), _SECONDS_FOR_BODY))
        except (asyncio.TimeoutError, ClientDisconnect):
            raise ApiError(408, f"the request did not arrive within {_SECONDS_FOR_BODY} seconds") from None
        self._check_name(request.model)
        answer = self._service.submit(request)
        watcher = asyncio.create_task(self._cancel_on_leaving(http, answer))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.remove)

        reply = Reply(request, self._names[0], await answer.started())
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(answer, reply), media_type="text/event-stream", headers=headers)
        return JSONResponse(reply.whole("".join([text async for text in answer.texts()])))

    @staticmethod
    async def _cancel_on_leaving(http: fastapi.Request, answer: Answer) -> None:
        """A client also counts as gone once its response is complete, so this always ends."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            answer.cancel()


class _Server(uvicorn.Server):
    def __init__(self, application: fastapi.FastAPI, service: Service) -> None:
        options = {"log_level": "warning", "server_header": False, "timeout_graceful_shutdown": _SECONDS_FOR_SHUTDOWN}
        super().__init__(uvicorn.Config(application, lifespan="off", ws="none", **options))
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.cancel_all()  # or it would wait for their answers
        await super().shutdown(sockets)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is None and not _access.is_loopback(host):
        raise InputError(f"other machines could reach the host {host!r}, so it needs --api-key")
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("an API key consists of printable ASCII characters, without spaces")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    return listener


def serve(model: LanguageModel, names: Sequence[str], listener: socket.socket, api_key: str | None, queue: int) -> None:
    """Returns after a Ctrl-C."""
    service = Service(model, queue)
    server = _Server(_Api(service, names, model.generator.context, api_key).application(), service)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    with contextlib.suppress(KeyboardInterrupt):
        tell(f"Serving {names[0]} on {model.generator.device.uri} at http://{address}/v1")
        server.run([listener])
