"""Guesses how the sizes of a graph follow from a few symbols, from the sizes that it has been seen with.

A guess is checked against each call, so a wrong one costs a compilation and never a result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pumice.torch._builder import Size, product

Column = tuple[int, ...]
"""One size in each of the calls."""

# As in the last row of a matrix: width * (rows - 1).
_SHIFTS = (0, -1, 1, -2, 2)


class Formula(NamedTuple):
    """factor * (symbol + shift) * ..."""

    factor: int
    terms: tuple[tuple[int, int], ...] = ()

    def evaluate(self, symbols: Sequence[Size]) -> Size:
        return product([self.factor, *(symbols[symbol] + shift for symbol, shift in self.terms)])


class Formulas:
    def __init__(self, seen: Sequence[Sequence[int]]) -> None:
        columns: list[Column] = list(zip(*seen, strict=True))
        self._symbols: list[Column] = []
        self._terms: list[tuple[int, int]] = []
        formulas = {column: self._explain(column) for column in sorted(set(columns), key=sum)}
        self._formulas = [formulas[column] for column in columns]
        self._places = [columns.index(symbol) for symbol in self._symbols]
        self.symbol_count = len(self._symbols)

    def _candidates(self) -> Iterator[tuple[tuple[int, int], ...]]:
        for degree in (0, 1, 2):
            yield from itertools.combinations_with_replacement(self._terms, degree)
        yield from (((symbol, shift),) for symbol in range(len(self._symbols)) for shift in _SHIFTS)

    def _explain(self, column: Column) -> Formula:
        calls = [*zip(*self._symbols, strict=True)] or [()] * len(column)
        for terms in self._candidates():
            units = [int(Formula(1, terms).evaluate(symbols)) for symbols in calls]
            if units[0] > 0 and all(column[0] // units[0] * u == size for u, size in zip(units, column, strict=True)):
                return self._keep(Formula(column[0] // units[0], terms))
        for symbol, values in enumerate(self._symbols):
            if len({size - value for size, value in zip(column, values, strict=True)}) == 1:
                return self._keep(Formula(1, ((symbol, column[0] - values[0]),)))
        self._symbols.append(column)
        return self._keep(Formula(1, ((len(self._symbols) - 1, 0),)))

    def _keep(self, formula: Formula) -> Formula:
        self._terms += [term for term in dict.fromkeys(formula.terms) if term not in self._terms]
        return formula

    def evaluate(self, symbols: Sequence[Size]) -> list[Size]:
        values = {formula: formula.evaluate(symbols) for formula in set(self._formulas)}
        return [values[formula] for formula in self._formulas]

    def solve(self, sizes: Sequence[int]) -> list[int] | None:
        """The symbols that give these sizes, if any do."""
        symbols = [sizes[place] for place in self._places]
        return symbols if self.evaluate(symbols) == list(sizes) else None

    def dimensions(self) -> list[int | str]:
        """Each size as an input declares it."""
        return [
            formula.factor
            if not formula.terms
            else self.name(formula.terms[0][0])
            if formula == Formula(1, ((formula.terms[0][0], 0),))
            else str(formula)
            for formula in self._formulas
        ]

    @staticmethod
    def name(symbol: int) -> str:
        return f"s{symbol}"
