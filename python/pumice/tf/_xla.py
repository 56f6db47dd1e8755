"""Has XLA lower a traced function to StableHLO, which it does only for fixed sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pumice import _graph
from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Builder, Value
from pumice.tf._captures import is_inlined

# In the first line of HLO text: "{4}: (3, {}, may-alias)" says that result 4 is the new value of parameter 3.
_UPDATE = re.compile(r"\{(\d*)\}: \((\d+), \{\}")
_REJECTION = re.compile("unsupported operations|No registered|compile-time constant|not supported|unimplemented", re.I)


@dataclass(frozen=True)
class Lowered:
    """A module that takes the function's arguments and then what it captures. It refers to nothing of TensorFlow's."""

    text: bytes
    updated: list[int]
    """The inputs whose next values follow the function's own results."""

    def build(self, builder: Builder, inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        """The function's results, and the inputs as it leaves them."""
        results = _graph.lower_stablehlo(builder, self.text, inputs)
        count = len(results) - len(self.updated)
        updates = dict(zip(self.updated, results[count:], strict=True))
        return results[:count], [updates.get(place, value) for place, value in enumerate(inputs)]


def lower(name: str, concrete: Any, specs: Sequence[Any], is_written: Mapping[int, bool], is_fixed: bool) -> Lowered:
    """Raises ModelError if the sizes are at fault, which they are not if the signature `is_fixed`.

    `is_written` has the identity of each captured tensor that is an input, in their order.
    """

    @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
    def flat(*tensors: Any) -> list[Any]:
        captured = [
            tf.constant(each.numpy(), each.dtype) if is_inlined(each) else each for each in concrete.captured_inputs
        ]
        return [each for each in tf.nest.flatten(concrete._call_flat(list(tensors), captured)) if tf.is_tensor(each)]

    try:
        at_stage = flat.experimental_get_compiler_ir(*specs)
        text = at_stage(stage="stablehlo")
        header = at_stage(stage="hlo").partition("\n")[0] if any(is_written.values()) else ""
    except (ValueError, tf.errors.OpError) as error:
        cause = _cause_of(error, concrete)
        if is_fixed or _REJECTION.search(cause):
            raise UnsupportedError(f'XLA cannot compile "{name}": {cause}') from None
        raise ModelError(cause) from None
    captured = [id(each) for each in flat.get_concrete_function(*specs).captured_inputs]
    updates = sorted((int(result or 0), int(parameter)) for result, parameter in _UPDATE.findall(header))
    updated = [parameter for _, parameter in updates]
    if captured != list(is_written) or not all(is_written[captured[place - len(specs)]] for place in updated):
        raise UnsupportedError(f'XLA uses the variables of "{name}" in another way than its graph says')
    return Lowered(text.encode(), updated)


def _cause_of(error: Exception, concrete: Any) -> str:
    cause = re.split(r"\n(?:The op is created at|\s*File \")", str(error))[0].strip()
    operations = concrete.graph.get_operations()
    of_text = {each.type for each in operations if any(tensor.dtype == tf.string for tensor in each.outputs)}
    if of_text := of_text - {"Const", "Identity"}:  # XLA may only have named the result that is a string
        return f"{', '.join(sorted(of_text))} gives strings. {cause}"
    return cause
