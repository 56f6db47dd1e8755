"""`InferenceSession`: a model on the device that its first provider stands for."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pumice._device import Device
from pumice._errors import Error, InputError
from pumice._loading import load
from pumice._model import Model, encoded_name
from pumice.ort import _errors
from pumice.ort._binding import IOBinding
from pumice.ort._errors import Fail, InvalidArgument, NoSuchFile, translated
from pumice.ort._options import RunOptions, SessionOptions
from pumice.ort._providers import Provider, Providers, is_gpu
from pumice.ort._signature import ModelMetadata, NodeArg, Signature
from pumice.ort._values import OrtValue, content_of

# Each set of overridden initializers is a compilation of its own, with a copy of the other weights.
_MAX_OVERRIDING_MODELS = 4


def _copy_of(given: SessionOptions | None) -> SessionOptions:
    """Programs change their options for the next session. They may also be ONNX Runtime's, which hide their lists."""
    options = SessionOptions()
    for name, default in vars(options).items():
        setattr(options, name, copy.copy(getattr(given, name, default)))
    return options


def _with_initializers_as_inputs(model: Model, names: frozenset[str]) -> Model:
    return Model(model._handle.with_initializers_as_inputs([*map(encoded_name, names)]))


def _check_not_terminated(run_options: RunOptions | None) -> None:
    if run_options is not None and run_options.terminate:
        raise Fail("the call was cancelled")


class InferenceSession:
    """Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_tuning: Any,
    ) -> None:
        self._source = path_or_bytes
        # Libraries read these two, although they are private.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if self._model_path else path_or_bytes
        self._options = _copy_of(sess_options)
        self._profiled_call: tuple[Model, dict[str, Any]] | None = None
        self._start_ns = time.time_ns()
        self._open(providers, provider_options)

    @property
    def model(self) -> Model:
        return self._model

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again, on the device that these stand for."""
        self._open(providers, provider_options)

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider.as_reported(self._model.device)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_inputs(self) -> list[NodeArg]:
        return self._signature.inputs()

    def get_outputs(self) -> list[NodeArg]:
        return self._signature.outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._signature.overridable_initializers()

    def get_modelmeta(self) -> ModelMetadata:
        return self._signature.metadata

    def disable_fallback(self) -> None:
        """Does nothing: a session whose device fails never moves to another."""

    def enable_fallback(self) -> None:
        """Does nothing: a session whose device fails never moves to another."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, in that order, or else all of them."""
        names = self._checked_names(output_names)
        results = self._call(Model.run, input_feed, run_options)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, "")`, or `callback([], user_data, message)`."""
        names, feed = list(self._checked_names(output_names)), dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(names, feed, run_options), ""
            except Error as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, name="pumice.ort").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._outputs:
            raise InvalidArgument("no output is bound")
        self._checked_names(list(iobinding._outputs))
        run = Model._run_on_device if iobinding._has_output_on_device() else Model.run
        iobinding._receive(self._call(run, iobinding._inputs, run_options))

    def get_profiling_start_time_ns(self) -> int:
        return self._start_ns if self._options.enable_profiling else 0

    def end_profiling(self) -> str:
        """Writes a trace of the kernels of the latest call, which runs again for it. Gives the file's name."""
        if not self._options.enable_profiling:
            return ""
        self._options.enable_profiling = False
        call, self._profiled_call = self._profiled_call, None
        name = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        Path(name).write_text(call[0].profile(call[1], runs=1).to_trace() if call else "[]", "utf-8")
        return name

    def _open(self, providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> None:
        options = self._options
        if options.optimized_model_filepath:
            raise _errors.NotImplemented("Pumice writes no optimised ONNX file; session.model.save() writes its own")
        if self._model_path is not None and not os.path.exists(self._model_path):
            raise NoSuchFile(f"cannot read the model {self._model_path!r}: there is no such file")
        provider = Provider.first_of(providers or options._providers, provider_options)
        try:
            model = self._load(provider.open(options.intra_op_num_threads))
        except Error as error:
            raise translated(error) from None
        if options._entries.get("session.disable_cpu_ep_fallback") == "1":
            on_cpu = model.stats()["cpu_fallbacks"] if is_gpu(model.device) else ["the whole model"]
            if on_cpu:
                raise Fail(f"session.disable_cpu_ep_fallback is set, but the CPU would run {', '.join(on_cpu)}")
        self._provider, self._model, self._signature = provider, model, Signature(model)
        self._overriding = functools.lru_cache(_MAX_OVERRIDING_MODELS)(
            functools.partial(_with_initializers_as_inputs, model)
        )

    def _load(self, device: Device) -> Model:
        options = self._options
        weights = {name: content_of(value) for name, value in options._initializers.items()}
        load_with = functools.partial(load, self._source, device, weights=weights)
        if options._dims and not options._dims_by_denotation:
            with contextlib.suppress(InputError):  # the model may lack one of the names
                return load_with(dims=options._dims)
        model = load_with()
        if not options._dims and not options._dims_by_denotation:
            return model
        dims = Signature(model).dims(options._dims, options._dims_by_denotation)
        return load_with(dims=dims) if dims else model

    def _checked_names(self, output_names: Sequence[str] | None) -> Sequence[str]:
        known = self._signature.output_names
        names = [] if output_names is None else list(output_names)
        if isinstance(output_names, str) or any(name not in known for name in names):
            raise InvalidArgument(f"output_names is {output_names!r}, but must list some of {list(known)}")
        return names or list(known)

    def _call(
        self, run: Callable[..., dict[str, Any]], input_feed: Mapping[str, Any], run_options: RunOptions | None
    ) -> dict[str, Any]:
        if not hasattr(input_feed, "items"):
            raise InvalidArgument(f"input_feed maps names to values, but is a {type(input_feed).__name__}")
        feed = {name: content_of(value) for name, value in input_feed.items()}
        overridden = self._signature.overridable_names.intersection(feed)
        _check_not_terminated(run_options)
        try:
            model = self._overriding(overridden) if overridden else self._model
            results = run(model, feed)
        except Error as error:
            raise translated(error) from None
        _check_not_terminated(run_options)
        if self._options.enable_profiling:
            # A bound input may be memory that its owner frees after the call.
            self._profiled_call = model, {name: copy.copy(value) for name, value in feed.items()}
        return results
