// Gaussian elimination and its kin. Each loop takes one step for each row or column, and masks what is finished.
#include "graph/composites/linalg/elimination.hpp"

#include <cmath>

#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::linalg {
namespace {

// What LAPACK compares pivots by.
Value pivot_size(const Matrix& a) { return a.is_complex() ? abs(a.real()) + abs(a.imaginary()) : abs(a.real()); }

// Solves a x = b for a lower triangle. It takes and gives transposes, so that its sums run along rows.
Matrix substitute(const Matrix& a, const Matrix& b, bool has_unit_diagonal) {
  const auto step = [&](Value k, const Matrices& now, const Matrices& fixed) -> Matrices {
    const Matrix& x = now[0];
    const Matrix row = line_at(fixed[0], kRowAxis, k);
    const Matrix rest = line_at(fixed[1], kColumnAxis, k) - sum(masked(x.column_numbers() < k, x * row), kColumnAxis);
    return {with_line(x, kColumnAxis, k, has_unit_diagonal ? rest : rest / line_at(row, kColumnAxis, k))};
  };
  return iterate(a.rows(), {b.zeros(b.rows(), b.columns())}, {a, b}, step)[0];
}

Matrix upside_down(const Matrix& a) {
  return a.map([](Value part) { return reverse(part, kRowAxis); });
}

}  // namespace

LuFactors lu(const Matrix& a) {
  require_matrices(a);
  const Size steps = min(a.rows(), a.columns());
  const auto step = [](Value k, const Matrices& now, const Matrices& /*fixed*/) -> Matrices {
    const Value is_left = now[0].row_numbers() >= k;
    const Matrix candidates = line_at(now[0], kColumnAxis, k);
    const Value chosen =
        position_of_extreme(ScalarOp::kMax, select(is_left, pivot_size(candidates), -1), kRowAxis, false);
    const Matrix pivot = line_at(candidates, kRowAxis, chosen);
    const Matrix column = with_rows_swapped(candidates, k, chosen);
    const Matrix factors = select(equal(pivot_size(pivot), 0), column, column / pivot);

    const Matrix x = with_rows_swapped(now[0], k, chosen);
    const Matrix reduced =
        select(equal(x.column_numbers(), k), factors, x - factors * line_at(now[0], kRowAxis, chosen));
    return {select((x.row_numbers() > k) & (x.column_numbers() >= k), reduced, x),
            with_line(now[1], kRowAxis, k, chosen)};
  };
  const Value no_pivots = broadcast_to(index_scalar(a.builder(), 0), a.batch_of(steps, 1));
  const Matrices last = iterate(steps, {a, no_pivots}, {}, step);
  return {last[0], last[1].real()};
}

Value permutation_of(Value pivots, const Size& rows) {
  const auto step = [](Value k, const Matrices& now, const Matrices& fixed) -> Matrices {
    return {with_rows_swapped(now[0], k, line_at(fixed[0], kRowAxis, k).real())};
  };
  const Value in_order = broadcast_to(unsqueeze(pivots.builder().iota(rows), {1}), Matrix(pivots).batch_of(rows, 1));
  return iterate(pivots.size(kRowAxis), {in_order}, {pivots}, step)[0].real();
}

Matrix solve_with_lu(const LuFactors& factors, const Matrix& b, bool is_adjoint) {
  const Matrix packed = as_square(factors.packed);
  const Matrix given = as_operand_beside(packed, b, packed.rows());
  const Value order = permutation_of(factors.pivots, packed.rows());
  if (!is_adjoint) {
    const Matrix y = solve_triangular(packed, rows_in_order(given, order), {.has_unit_diagonal = true});
    return solve_triangular(packed, y, {.is_lower = false});
  }
  const Matrix y = solve_triangular(adjoint(packed), given, {});
  const Matrix x = solve_triangular(adjoint(packed), y, {.is_lower = false, .has_unit_diagonal = true});
  return x.map([&](Value part) { return scatter(part, order, part, kRowAxis); });
}

Value determinant(const LuFactors& real_factors) {
  const Value pivots = diagonal(as_square(real_factors.packed)).real();
  const Value is_exchanged = ~equal(real_factors.pivots, positions(pivots, kRowAxis));
  return reduce(ScalarOp::kMul, select(is_exchanged, -pivots, pivots), {kRowAxis});
}

Matrix cholesky(const Matrix& a) {
  const Matrix square = as_square(a);
  const auto step = [](Value k, const Matrices& now, const Matrices& fixed) -> Matrices {
    const Matrix& factor = now[0];
    const Matrix known = sum(factor * conjugate(line_at(factor, kRowAxis, k)), kColumnAxis);
    const Matrix rest = line_at(fixed[0], kColumnAxis, k) - known;
    const Value pivot = line_at(rest.real(), kRowAxis, k).real();
    const Value root = select(pivot > 0, sqrt(pivot), NAN);
    const Value row = factor.row_numbers();
    return {with_line(factor, kColumnAxis, k, select(equal(row, k), root, masked(row > k, rest / root)))};
  };
  return iterate(square.rows(), {square.zeros(square.rows(), square.rows())}, {square}, step)[0];
}

Value first_failure(Value has_failed) {
  const Value numbers = select(has_failed, positions(has_failed, kRowAxis) + 1, kMaxElements);
  const Value first = reduce(ScalarOp::kMin, numbers, {kRowAxis});
  return select(first < kMaxElements, first, 0);
}

Matrix solve_triangular(const Matrix& a, const Matrix& b, const TriangularSystem& system) {
  require_matrices(b);
  const Matrix triangle = system.is_on_left ? as_square(a) : transposed(as_square(a));
  const Matrix columns = as_operand_beside(triangle, system.is_on_left ? b : transposed(b), triangle.rows());
  const Matrix x = system.is_lower == system.is_on_left
                       ? substitute(triangle, transposed(columns), system.has_unit_diagonal)
                       : rotated(substitute(rotated(triangle), rotated(transposed(columns)), system.has_unit_diagonal));
  return system.is_on_left ? transposed(x) : x;
}

TridiagonalSolution solve_tridiagonal(const Matrix& below, const Matrix& on, const Matrix& above, const Matrix& b) {
  require_matrices(b);
  const Size order = b.rows();
  const auto beside_b = [&](const Matrix& diagonal) { return as_operand_beside(b, diagonal, order); };
  if (element_count(b.real().shape()) == 0) return {b, beside_b(on)};

  // An equation is a row of three coefficients, from the column that is being eliminated on, and then its right side.
  constexpr int64_t kCoefficients = 3;
  const auto columns_of = [](const Matrix& a, const Size& first, const Size& count) {
    return a.map([&](Value part) { return slice(part, kColumnAxis, {first, count, 1}); });
  };
  const auto coefficient = [&](const Matrix& equation, int64_t place) { return columns_of(equation, place, 1); };
  const auto right_side = [&](const Matrix& equation) { return columns_of(equation, kCoefficients, b.columns()); };
  const auto shifted = [&](const Matrix& equation) {
    return side_by_side({columns_of(equation, 1, 2), equation.zeros(1, 1), right_side(equation)});
  };
  const Value has_next = b.row_numbers() < index_scalar(b.builder(), order - 1);
  const Matrix equations = side_by_side({beside_b(below), beside_b(on), masked(has_next, beside_b(above)), b});

  const auto eliminate = [&](Value k, const Matrices& now, const Matrices& fixed) -> Matrices {
    const Matrix next = masked(k + 1 < index_scalar(k.builder(), order), line_at(fixed[0], kRowAxis, k + 1));
    const Value swaps = pivot_size(coefficient(now[1], 0)) < pivot_size(coefficient(next, 0));
    const Matrix kept = select(swaps, next, now[1]);
    const Matrix other = select(swaps, now[1], next);
    return {with_line(now[0], kRowAxis, k, kept), shifted(other - coefficient(other, 0) / coefficient(kept, 0) * kept)};
  };
  const Matrix first = shifted(corner(equations, 1, equations.columns()));
  const Matrix upper = iterate(order, {b.zeros(order, equations.columns()), first}, {equations}, eliminate)[0];

  const auto back_substitute = [&](Value k, const Matrices& now, const Matrices& fixed) -> Matrices {
    const Matrix equation = line_at(fixed[0], kRowAxis, k);
    const Matrix known = coefficient(equation, 1) * now[1] + coefficient(equation, 2) * now[2];
    const Matrix x = (right_side(equation) - known) / coefficient(equation, 0);
    return {with_line(now[0], kRowAxis, k, x), x, now[1]};
  };
  const Matrix none = b.zeros(1, b.columns());
  const Matrix x = iterate(order, {b.zeros(order, b.columns()), none, none}, {upside_down(upper)}, back_substitute)[0];
  return {upside_down(x), coefficient(upper, 0)};
}

}  // namespace pumice::linalg
