"""The fused cells from which PyTorch makes LSTM and GRU layers on a device, and their gradients.

`given` is the step's input times its weights, and `recalled` the hidden state times its own. A cell's last result is
what its backward pass needs.
"""

from __future__ import annotations

from pumice import _graph
from pumice._graph import Value
from pumice.torch._lowering.table import Site, lowers


def _gates(sums: Value, bias: Value | None, count: int) -> list[Value]:
    return _graph.split_evenly(_graph.scale_and_shift(sums.widen(), None, bias), 1, count)


def _over_batch(x: Value) -> Value:
    return x.sum([0]).without([0])


@lowers("_thnn_fused_lstm_cell")
def lstm_cell(
    site: Site, given: Value, recalled: Value, memory: Value, given_bias: Value | None, recalled_bias: Value | None
) -> tuple[Value, Value, Value]:
    sums = [a + b for a, b in zip(_gates(given, given_bias, 4), _gates(recalled, recalled_bias, 4), strict=True)]
    hidden, memory, *gates = _graph.lstm_step(sums, memory.widen())
    return hidden, memory, _graph.concat(gates, 1)


@lowers("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    site: Site, of_hidden: Value | None, of_memory: Value | None, before: Value, after: Value, saved: Value, _: bool
) -> tuple[Value, Value, Value]:
    admit, forget, candidate, output = _gates(saved, None, 4)
    of_hidden, of_memory = (output.like(0 if it is None else it) for it in (of_hidden, of_memory))
    shown = after.widen().tanh()
    of_memory = of_memory + of_hidden * output * (1 - shown * shown)
    of_gates = [
        of_memory * candidate * admit * (1 - admit),
        of_memory * before.widen() * forget * (1 - forget),
        of_memory * admit * (1 - candidate * candidate),
        of_hidden * shown * output * (1 - output),
    ]
    of_sums = _graph.concat(of_gates, 1)
    return of_sums, of_memory * forget, _over_batch(of_sums)


@lowers("_thnn_fused_gru_cell")
def gru_cell(
    site: Site, given: Value, recalled: Value, hidden: Value, given_bias: Value | None, recalled_bias: Value | None
) -> tuple[Value, Value]:
    new, old = _gates(given, given_bias, 3), _gates(recalled, recalled_bias, 3)
    result, *gates = _graph.gru_step([new[0] + old[0], new[1] + old[1], new[2]], hidden.widen(), old[2])
    return result, _graph.concat([*gates, hidden.widen(), old[2]], 1)


@lowers("_thnn_fused_gru_cell_backward")
def gru_cell_backward(site: Site, gradient: Value, saved: Value, _: bool) -> tuple[Value, ...]:
    gradient, (reset, update, candidate, hidden, recalled) = gradient.widen(), _gates(saved, None, 5)
    of_candidate = gradient * (1 - update) * (1 - candidate * candidate)
    of_gates = of_candidate * recalled * reset * (1 - reset), gradient * (hidden - candidate) * update * (1 - update)
    of_given, of_recalled = (_graph.concat([*of_gates, last], 1) for last in (of_candidate, of_candidate * reset))
    return of_given, of_recalled, gradient * update, _over_batch(of_given), _over_batch(of_recalled)
