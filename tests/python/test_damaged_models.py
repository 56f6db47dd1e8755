"""The onnx package's node tests, each with one thing made wrong. Each gives an answer or a clear error."""

import copy
import random
import re

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

import pumice
from onnx_cases import CASES, as_array

# A loop that is told to turn 2^62 times rightly does.
NODES = [case for case in CASES if not re.search("^simple/|expanded|loop", case)]
# Large numbers are past every limit, so that no case is merely slow.
INTEGERS = (0, 1, 2, 3, 7, -1, -2, -9, 2**31, -(2**31) - 1, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))
REALS = (0, -1, 0.3, 1e-30, 1e30, np.inf, np.nan)
DTYPES = ("bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64")


def damage_attribute(node, _arrays, choose):
    attribute = choose(node.attribute)
    if attribute.type == AttributeProto.INT:
        attribute.i = choose(INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = choose(REALS)
    elif attribute.ints and choose((True, True, False)):
        attribute.ints[choose(range(len(attribute.ints)))] = choose(INTEGERS)
    elif attribute.ints:
        attribute.ints.pop() if choose((True, False)) else attribute.ints.append(1)
    else:
        node.attribute.remove(attribute)


def damage_value(_node, arrays, choose):
    array = arrays[choose([name for name, array in arrays.items() if 0 < array.size <= 16])]
    array.flat[choose(range(array.size))] = np.array(choose(REALS if array.dtype.kind == "f" else INTEGERS)).astype(
        array.dtype
    )


def damage_shape(_node, arrays, choose):
    name = choose(list(arrays))
    shape = list(arrays[name].shape)
    axis = choose(range(len(shape) + 1))
    shape[axis : axis + choose((0, 1, 1))] = choose(([], [0], [1], [2], [5]))
    arrays[name] = np.resize(arrays[name], shape)


def damage_type(_node, arrays, choose):
    dtype = choose(DTYPES)
    for name in choose([arrays, [choose(list(arrays))]]):
        arrays[name] = arrays[name].astype(dtype)


def damage_inputs(node, _arrays, choose):
    node.input[choose(range(len(node.input)))] = choose(["", *node.input])


def damaged(case, seed):
    """The model and its inputs, or None. Some inputs become initializers, and some sizes are left open."""
    choose = random.Random(f"{case} {seed}").choice
    model = copy.deepcopy(CASES[case].model)
    graph = model.graph
    if not CASES[case].is_plain:
        return None
    inputs, _ = CASES[case].data_sets[0]
    arrays = {port.name: as_array(value).copy() for port, value in zip(graph.input, inputs, strict=True)}
    damage = choose((damage_attribute, damage_value, damage_shape, damage_type, damage_inputs))
    try:
        with np.errstate(all="ignore"):
            damage(graph.node[-1], arrays, choose)
    except IndexError:  # it has nothing of that kind
        return None
    del graph.input[:]
    for name, array in list(arrays.items()):
        if choose((True, False, False)):
            graph.initializer.append(numpy_helper.from_array(arrays.pop(name), name))
        else:
            shape = [choose((size, size, None)) for size in array.shape]
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
    for output in graph.output:
        output.ClearField("type")
    return model, arrays


def fault_of(model, arrays, device):
    try:
        pumice.load(model.SerializeToString(), device).run(arrays)
    except (pumice.ModelError, pumice.UnsupportedError, pumice.InputError):
        pass
    except Exception as error:
        return None if getattr(error, "reason", None) == "out of memory" else repr(error)
    return None


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_a_damaged_node_gives_an_answer_or_a_clear_error(seed):
    trials = {case: trial for case in NODES if (trial := damaged(case, seed))}
    assert len(trials) > 500
    assert {case: fault for case, trial in trials.items() if (fault := fault_of(*trial, "cpu"))} == {}
