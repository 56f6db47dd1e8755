"""`pumice.jax.jit`: runs one JAX function on a Pumice device, whatever JAX's own device is."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import jax
import numpy as np

from pumice import _dtypes, _graph, _messages, _native, _nesting
from pumice._array import Array, asarray, donate
from pumice._assembly import assemble
from pumice._device import Device, device_of, open_device
from pumice._errors import InputError, UnsupportedError
from pumice._model import FrontEnd, Model, precision_named
from pumice.jax import _callbacks
from pumice.jax._lowering import PLATFORM, text_of

Precision = Literal["f16", "bf16", "f32"] | None

_MAX_MODELS = 256
_contexts = itertools.count()


@jax.jit  # type: ignore[untyped-decorator]
def _tracing_context() -> dict[int, None]:
    """Its key is new whenever `jax.jit` would trace again: under other settings, or after `jax.clear_caches()`."""
    return {next(_contexts): None}


def _is_packed(dtype: Any) -> bool:
    """Whether a program takes and gives such elements in another form: keys as bits, complex numbers as pairs."""
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or np.issubdtype(dtype, np.complexfloating)


def _packed(leaf: Any, dtype: Any) -> Any:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.key_data(leaf)
    return np.array(leaf, dtype, order="C")[..., None].view(np.finfo(dtype).dtype) if _is_packed(dtype) else leaf


def _unpacker_of(leaf: Any) -> Callable[[Array], Any] | None:
    """What undoes `_packed` for leaves like this one, if anything has to. It keeps no reference to the leaf."""
    dtype = jax.typeof(leaf).dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        algorithm = jax.random.key_impl(leaf)
        return lambda bits: jax.random.wrap_key_data(jax.numpy.asarray(bits), impl=algorithm)
    return (lambda pairs: jax.numpy.asarray(pairs.numpy().view(dtype)[..., 0])) if _is_packed(dtype) else None


def _type_of(leaf: Any) -> Any:
    if isinstance(leaf, Array):
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    known = jax.eval_shape(lambda x: x, leaf)
    return jax.ShapeDtypeStruct(known.shape, known.dtype, weak_type=known.weak_type)


def _signature_of(leaf: Any) -> object:
    """All that tracing can tell about a leaf."""
    if isinstance(leaf, Array | np.ndarray | np.generic | jax.Array):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return type(leaf)


class _Uploads:
    """Copies of JAX's arrays on a device. Those never change, so a copy serves for as long as its original lives."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copies: dict[int, tuple[weakref.ref[Any], Array]] = {}

    def of(self, original: Any) -> Array:
        key = id(original)
        if known := self._copies.get(key):
            return known[1]
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if uploads := owner():
                uploads._copies.pop(key, None)

        copy = asarray(np.asarray(original), self._device)
        self._copies[key] = (weakref.ref(original, forget), copy)
        return copy


@dataclass(frozen=True)
class _Compiled:
    model: Model
    types: list[Any]
    """Of the arguments' leaves."""
    packs_arguments: bool
    unpackers: list[Callable[[Array], Any] | None]
    results: Any
    callbacks: object
    """Keeps the functions that the model calls back to."""


class Jitted:
    """A function that `jit` compiles, once for each combination of nesting, shapes, types and static values."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: Device,
        static: set[int | str],
        donated: set[int | str],
        precision: Precision,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._device = device
        self._static = static
        self._donated = donated
        self._precision = precision
        self._uploads = None if device.info["type"] == "cpu" else _Uploads(device)
        self._compiled: OrderedDict[Hashable, _Compiled] = OrderedDict()
        self._lock = threading.RLock()

    @property
    def device(self) -> Device:
        return self._device

    @property
    def models(self) -> list[Model]:
        """What has been compiled so far, the most recently used last. Their inputs are the arguments' leaves."""
        with self._lock:
            return [compiled.model for compiled in self._compiled.values()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a module file for the shapes, types and static values of the last call.

        The loaded model takes the other arguments, and gives the results, in their own nesting.
        """
        with self._lock:
            if not self._compiled:
                raise UnsupportedError("a function is saved for the shapes of its last call, so call it first")
            key: Any = next(reversed(self._compiled))
            compiled = self._compiled[key]
        if compiled.packs_arguments or any(compiled.unpackers):
            raise UnsupportedError("a function that takes or gives keys or complex numbers cannot be saved")
        constants, places, nesting = key[:3]
        examples = dict(zip(places, jax.tree.unflatten(nesting, compiled.types), strict=True))
        fixed = {place: value for place, _, value in constants}
        functions = {"main": _with_nesting(self._function, examples, fixed)}
        assemble(functions, variables={}, weights={}, device=self._device, precision=self._precision).save(path)

    def __get__(self, owner: object, _: type | None = None) -> Callable[..., Any]:
        return self if owner is None else types.MethodType(self, owner)

    def __call__(self, /, *positions: Any, **keywords: Any) -> Any:
        """Starts the function and returns at once, with Arrays in the function's own nesting."""
        arguments: dict[int | str, Any] = dict([*enumerate(positions), *keywords.items()])
        count = len(positions)
        fixed = {place: arguments.pop(place) for place in list(arguments) if _is_among(place, self._static, count)}
        places = tuple(arguments)
        leaves, nesting = jax.tree.flatten(tuple(arguments.values()))

        def call_with(values: Iterable[Any]) -> Any:
            given = {**fixed, **dict(zip(places, jax.tree.unflatten(nesting, values), strict=True))}
            return self._function(*map(given.get, range(count)), **{name: given[name] for name in keywords})

        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):  # another transformation is tracing this call
            return call_with(np.asarray(leaf) if isinstance(leaf, Array) else leaf for leaf in leaves)

        constants = tuple((place, type(value), value) for place, value in fixed.items())
        key = (constants, places, nesting, tuple(map(_signature_of, leaves)), *_tracing_context())
        try:
            hash(key)
        except TypeError as error:
            raise InputError(f"static arguments must be hashable: {error}") from None
        with self._lock:
            if key not in self._compiled:
                _check_leaves(arguments)
                self._compiled[key] = self._compile(call_with, leaves)
                if len(self._compiled) > _MAX_MODELS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            compiled = self._compiled[key]

        if self._donated:
            given_up = [
                _is_among(place, self._donated, count)
                for place, argument in zip(places, nesting.children(), strict=True)
                for _ in range(argument.num_leaves)
            ]
            leaves = [
                donate(leaf) if is_given_up and isinstance(leaf, Array) else leaf
                for leaf, is_given_up in zip(leaves, given_up, strict=True)
            ]
        if compiled.packs_arguments:
            leaves = [_packed(leaf, known.dtype) for leaf, known in zip(leaves, compiled.types, strict=True)]
        if self._uploads:
            leaves = [self._uploads.of(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        results = compiled.model(*leaves)
        # A function with side effects has one more output.
        pairs = zip(compiled.unpackers, results if isinstance(results, tuple) else (results,), strict=False)
        return jax.tree.unflatten(compiled.results, [unpack(array) if unpack else array for unpack, array in pairs])

    def _compile(self, call_with: Callable[[Iterable[Any]], Any], leaves: Sequence[Any]) -> _Compiled:
        traced: list[Any] = []

        def flat(*values: Any) -> list[Any]:
            results, nesting = jax.tree.flatten(call_with(values))
            traced[:] = [_unpacker_of(result) for result in results], nesting
            return results

        flat.__name__ = getattr(self._function, "__name__", "function")
        given = [_type_of(leaf) for leaf in leaves]
        lowered = _lowered(flat, given)
        _messages.follow_logger_level()
        target = open_device(self._device), precision_named(self._precision)
        model = Model(_native.load_program(text_of(lowered.compiler_ir()), _callbacks.dispatch, *target))
        if len(model.inputs) != len(given):
            raise UnsupportedError(f"{flat.__name__} closes over a jax.Ref or a tracer; pass its value as an argument")
        packs = any(_is_packed(known.dtype) for known in given)
        return _Compiled(model, given, packs, traced[0], traced[1], lowered._lowering.compile_args["host_callbacks"])


def _lowered(function: Callable[..., Any], types: Iterable[Any]) -> Any:
    trace = jax.jit(function, keep_unused=True).trace(*types)
    try:
        return trace.lower(lowering_platforms=(PLATFORM,))
    except (NotImplementedError, ValueError) as error:
        raise UnsupportedError(f"JAX cannot lower {function.__name__} to plain StableHLO: {error}") from None


def _with_nesting(
    function: Callable[..., Any], examples: dict[int | str, Any], fixed: dict[int | str, Any]
) -> tuple[_native.Source, FrontEnd]:
    """Lowers the function with its inputs and outputs named by their paths. Arguments come by position or keyword."""
    parameters = inspect.signature(function).parameters.values()
    listed = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names = {
        place: place if isinstance(place, str) else listed[place] if place < len(listed) else f"argument{place}"
        for place in examples
    }

    def is_tensor(value: Any) -> bool:
        return hasattr(value, "dtype") or isinstance(value, int | float)

    tree, inputs = _nesting.describe({names[place]: value for place, value in examples.items()}, is_tensor, set())
    traced: list[tuple[_nesting.Tree, list[str]]] = []

    def flat(*tensors: Any) -> list[Any]:
        built = tree.build({name: tensor for (name, _), tensor in zip(inputs, tensors, strict=True)})
        given = {**fixed, **{place: built[name] for place, name in names.items()}}
        keywords = {place: given.pop(place) for place in list(given) if isinstance(place, str)}
        form, outputs = _nesting.describe(function(*map(given.get, range(len(given))), **keywords), is_tensor, set())
        traced.append((form, [name for name, _ in outputs]))
        return [tensor for _, tensor in outputs]

    def declared(name: str, tensor: Any) -> tuple[str, _native.DType, list[int]]:
        dtype = _dtypes.from_numpy(np.dtype(tensor.dtype))
        if dtype is None:
            raise UnsupportedError(f'"{name}" is {tensor.dtype}, which no model takes or gives')
        return name, dtype, list(tensor.shape)

    lowered = _lowered(flat, (example for _, example in inputs))
    if lowered._lowering.compile_args["host_callbacks"]:
        raise UnsupportedError("a function that calls back to Python cannot be saved")
    results, output_names = traced[-1]
    text = text_of(lowered.compiler_ir())
    source = _graph.make_source(
        [declared(*pair) for pair in inputs],
        list(map(declared, output_names, lowered.out_info)),
        lambda builder, values: _graph.lower_stablehlo(builder, text, values),
        starts_exact=False,
        size_inputs=[],
    )
    return source, FrontEnd(_nesting.Nesting(tree, sum(isinstance(place, int) for place in examples), results))


def _check_leaves(arguments: dict[int | str, Any]) -> None:
    for place, argument in arguments.items():
        for path, leaf in jax.tree_util.tree_flatten_with_path(argument)[0]:
            is_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OUSMm"
            if not is_numpy and not isinstance(leaf, Array | jax.Array | int | float | complex):
                raise InputError(
                    f"argument {place}{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, but must be an array "
                    "or a number, or else be static"
                )


def _is_among(place: int | str, places: set[int | str], count: int) -> bool:
    """A negative position counts back from the `count` positional arguments."""
    return place in places or (isinstance(place, int) and place - count in places)


def _places(function: Callable[..., Any], numbers: int | Sequence[int], names: str | Sequence[str]) -> set[int | str]:
    """Each of these arguments by its position and by its name, as it may be passed either way."""
    places: set[int | str] = {
        *([numbers] if isinstance(numbers, int) else numbers),
        *([names] if isinstance(names, str) else names),
    }
    for index, parameter in enumerate(inspect.signature(function).parameters.values() if places else ()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and places & {index, parameter.name}:
            places |= {index, parameter.name}
    return places


@overload
def jit(function: Callable[..., Any], device: Device | str | None = ..., **options: Any) -> Jitted: ...
@overload
def jit(*, device: Device | str | None = ..., **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    device: Device | str | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    precision: Precision = None,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """As `jax.jit`, but the function runs on a Pumice device, and its results stay there as Arrays.

    Args:
        function: Takes and returns pytrees. Without it, this gives a decorator with the other arguments.
        device: A URI or a Device. By default, `get_first_device()`.
        static_argnums: The positions of arguments that are compiled in, as `static_argnames` has their names.
        static_argnames: See `static_argnums`.
        donate_argnums: The positions of arguments whose Arrays are given up, as by `pumice.donate`, so that results can
            take their memory. JAX's and NumPy's own arrays stay as they are.
        donate_argnames: The names of such arguments.
        precision: As for `pumice.load`.
    """

    def decorate(function: Callable[..., Any]) -> Jitted:
        if not callable(function):
            raise InputError(f"jit takes a function, not a {type(function).__name__}")
        static = _places(function, static_argnums, static_argnames)
        donated = _places(function, donate_argnums, donate_argnames)
        if both := static & donated:
            raise InputError(f"argument {min(map(repr, both))} cannot be both static and donated")
        return Jitted(function, device_of(open_device(device)), static, donated, precision)

    return decorate if function is None else decorate(function)
