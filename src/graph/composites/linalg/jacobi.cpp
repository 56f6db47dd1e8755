// Jacobi's method, in a parallel order.
//
// A rotation mixes two rows so that the element which couples them becomes zero. In round r, row i is paired with row
// (r - i) mod n, and all pairs turn at once. After n rounds, a sweep, each row has met every other. This is the modulus
// ordering of Luk and Park, which converges as the serial one does: in the end quadratically.
#include "graph/composites/linalg/jacobi.hpp"

#include "graph/composites/indexing.hpp"
#include "graph/composites/linalg/householder.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/selection.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::linalg {
namespace {

// Twice what LAPACK allows its own Jacobi method. A matrix that has not converged by then gives NaN.
constexpr int kMaxSweeps = 60;

Matrix of_partners(const Matrix& a, Value partners, int axis = kRowAxis) {
  return a.map([&](Value part) { return gather(part, flat(partners), axis, op::Gather::Bounds::kClamped); });
}

// For each row: it becomes row + (sine * partner - versine * row). Unlike a cosine, which rounds to 1, the versine
// keeps the many small rotations from lengthening the rows.
struct Rotations {
  Matrix sine;
  Value versine;
  Value shift;          ///< What the row's diagonal element gains.
  Value is_turned;      ///< Whether the rotation does anything.
  Value coupling_size;  ///< Over the geometric mean of the two diagonal elements, or 0 if it is negligible.
};

// The rotations that diagonalise a Hermitian 2 x 2 block for each pair, of which each row gives its own two elements.
Rotations rotations_for(Value diagonal, const Matrix& own_coupling, Value partners) {
  // Both rows of a pair must use the very same number, or they would turn by different angles.
  const Value row = positions(diagonal, kRowAxis);
  const Value is_first = row < partners;
  const Matrix coupling = select(is_first, own_coupling, conjugate(of_partners(own_coupling, partners)));
  const Value other = of_partners(diagonal, partners).real();

  const Value size = coupling.is_complex() ? abs(coupling.complex()) : abs(coupling.real());
  const Value counts = ~equal(row, partners) & (size > negligible_size(size));
  const Value relative_size = select(counts, size / (sqrt(abs(diagonal)) * sqrt(abs(other))), 0);
  const Value is_turned = relative_size > epsilon_of(size) / 2;

  const Value half_gap = (diagonal - other) * 0.5;
  const Value divisor = abs(half_gap) + abs(Complex{half_gap, size});
  const Value is_greater = (half_gap > 0) | (equal(half_gap, 0) & is_first);
  const Matrix tangent = masked(is_turned, coupling / select(is_greater, divisor, -divisor));
  const Value secant = sqrt(1 + squared_magnitude(tangent));
  return {tangent / secant, squared_magnitude(tangent) / (secant * (1 + secant)),
          (tangent * conjugate(coupling)).real(), is_turned, relative_size};
}

Matrix rotate_rows(const Matrix& a, const Rotations& rotations, Value partners) {
  return a + (rotations.sine * of_partners(a, partners) - rotations.versine * a);
}

// Multiplies by the adjoint from the right.
Matrix rotate_columns(const Matrix& a, const Rotations& rotations, Value partners) {
  return a + (adjoint(rotations.sine) * of_partners(a, partners, kColumnAxis) - transposed(rotations.versine) * a);
}

struct Round {
  Rotations rotations;
  Matrices state;
};

struct Convergence {
  Matrices state;
  Matrix rotation;  ///< The product of all rotations, if that was asked for.
  Value has_converged;
};

// Plays rounds until a whole sweep meets no coupling above the tolerance. That last sweep still rotates the smaller
// ones.
Convergence converge(const Matrices& state, bool keeps_rotation, const Size& terms,
                     const std::function<Round(const Matrices& state, Value partners)>& play) {
  const Matrix& model = state[0];
  const Size order = model.rows();
  const auto with_rest = [](Matrices first, const Matrices& rest, int skipped = 0) {
    first.insert(first.end(), rest.begin() + skipped, rest.end());
    return first;
  };

  // Carries the largest coupling that each row has met, the rotation, and the state.
  const auto round = [&](Value number, const Matrices& now, const Matrices& /*fixed*/) {
    const Value difference = number - now[0].row_numbers();
    const Value partners = select(difference < 0, difference + index_scalar(number.builder(), order), difference);
    const auto [rotations, next] = play(with_rest({}, now, 2), partners);
    const Matrix rotation = keeps_rotation ? rotate_rows(now[1], rotations, partners) : now[1];
    return with_rest({maximum(now[0].real(), rotations.coupling_size), rotation}, next);
  };
  // Carries whether to go on, the number of sweeps, whether each matrix has converged, the rotation, and the state.
  const auto sweep = [&](const Matrices& now, const Matrices& /*fixed*/) {
    const Value zero = now[4].zeros(order, 1).real();
    const Matrices swept = iterate(order, with_rest({zero}, now, 3), {}, round);
    // A coupling that is a sum of so many terms cannot be told from its rounding errors below this.
    const Value tolerance = sqrt(zero.builder().size_scalar(zero.dtype(), terms + 4)) * epsilon_of(zero);
    const Value worst = reduce(ScalarOp::kMax, swept[0].real(), {kRowAxis});
    const Value count = now[1].real() + 1;
    const Value goes_on = is_any(worst > tolerance) & (count < kMaxSweeps);
    return with_rest({goes_on, count, worst <= tolerance}, swept, 1);
  };

  Builder& builder = model.builder();
  const Value yes = builder.scalar(DType::kBool, 1);
  const Matrix identity = keeps_rotation ? model.identity(order, order) : model.zeros(1, 1);
  const Matrices first =
      with_rest({yes, index_scalar(builder, 0), broadcast_to(yes, model.batch_of(1, 1)), identity}, state);
  const Matrices last = order == 1 ? first : iterate_while(first, {}, sweep);
  return {with_rest({}, last, 4), last[3], last[2].real()};
}

// Orthonormal columns, of which the first ones point as the given ones do. Those are orthogonal already, but may be
// zero or mere rounding errors, and are sorted so that such ones come last.
Matrix completed_basis(const Matrix& columns, const Size& count) {
  const Reflectors reflectors = qr(columns);
  const Value lengths =
      pad_or_crop(transposed(diagonal(reflectors.packed)).real(), kColumnAxis, 0, count - columns.columns());
  return reflector_product(reflectors, count) * select(lengths < 0, scalar_like(lengths, -1), 1);
}

}  // namespace

Eigensystem hermitian_eigensystem(const Matrix& a, bool with_vectors) {
  const Matrix square = as_square(a);
  const Size order = square.rows();
  const Matrix no_vectors = square.zeros(order, with_vectors ? order : 0);
  if (element_count(square.real().shape()) == 0) return {square.zeros(order, 1).real(), no_vectors};

  // The diagonal is carried apart from the couplings, with what its sums have rounded away (Kahan's summation).
  const auto play = [](const Matrices& state, Value partners) -> Round {
    const Matrix& couplings = state[0];
    const Value values = state[1].real();
    const Value is_partner = equal(couplings.column_numbers(), partners);
    const Rotations rotations = rotations_for(values, sum(masked(is_partner, couplings), kColumnAxis), partners);
    const Matrix next = rotate_columns(rotate_rows(couplings, rotations, partners), rotations, partners);
    const Value is_zero = (is_partner & rotations.is_turned) | equal(diagonal_offsets(next.real()), 0);
    const Value shift = rotations.shift + state[2].real();
    const Value shifted = values + shift;
    return {rotations, {masked(~is_zero, next), shifted, shift - (shifted - values)}};
  };
  const auto [matrix, scale, is_finite] = normalized(hermitian_from_lower(square));
  const Matrices start{masked(~equal(diagonal_offsets(matrix.real()), 0), matrix), diagonal(matrix.real()),
                       matrix.zeros(order, 1).real()};
  const auto [state, rotation, has_converged] = converge(start, with_vectors, 0, play);

  const Value has_failed = ~(is_finite & has_converged);
  const Value ranks = argsort(state[1].real(), kRowAxis);
  return {nan_where(has_failed, rows_in_order(state[1], ranks) * scale).real(),
          with_vectors ? nan_where(has_failed, adjoint(rows_in_order(rotation, ranks))) : no_vectors};
}

// As Drmač and Veselić propose, pivoted QR comes first. Rotations then make the rows of R orthogonal: far fewer sweeps
// are needed, over fewer rows.
SingularSystem singular_system(const Matrix& a, SingularVectors vectors) {
  require_matrices(a);
  if (is_at_most(a.rows() + 1, a.columns())) {
    const auto [left, values, right] = singular_system(adjoint(a), vectors);
    return {right, values, left};
  }
  const Size count = min(a.rows(), a.columns());
  const auto width = [&](const Size& full) {
    return vectors == SingularVectors::kFull ? full : vectors == SingularVectors::kReduced ? count : 0;
  };
  const Matrix left_identity = a.identity(a.rows(), width(a.rows()));
  const Matrix right_identity = a.identity(a.columns(), width(a.columns()));
  if (element_count(a.real().shape()) == 0) return {left_identity, a.zeros(count, 1).real(), right_identity};

  const auto play = [](const Matrices& state, Value partners) -> Round {
    const Matrix& rows = state[0];
    const Rotations rotations =
        rotations_for(sum(squared_magnitude(rows), kColumnAxis).real(),
                      sum(rows * conjugate(of_partners(rows, partners)), kColumnAxis), partners);
    return {rotations, {rotate_rows(rows, rotations, partners)}};
  };
  const auto [matrix, scale, is_finite] = normalized(a);
  const auto [reflectors, column_order] = pivoted_qr(matrix);
  const Matrix top = corner(reflectors.packed, count, a.columns());
  const bool with_vectors = vectors != SingularVectors::kNone;
  const auto [state, rotation, has_converged] =
      converge({masked(diagonal_offsets(top.real()) >= 0, top)}, with_vectors, a.columns(), play);

  const Value has_failed = ~(is_finite & has_converged);
  const Value lengths = row_lengths(state[0]);
  const Value ranks = argsort(lengths, kRowAxis, true);
  const Value values = nan_where(has_failed, rows_in_order(lengths, ranks) * scale).real();
  if (!with_vectors) return {left_identity, values, right_identity};

  const Matrix padded = adjoint(rows_in_order(rotation, ranks)).map([&](Value part) {
    const Value taller = pad_or_crop(part, kRowAxis, 0, left_identity.rows() - count);
    return pad_or_crop(taller, kColumnAxis, 0, left_identity.columns() - count);
  });
  const Value is_rotated = padded.column_numbers() < index_scalar(a.builder(), count);
  const Matrix left = apply_reflectors(reflectors, select(is_rotated, padded, left_identity));
  const Matrix basis = completed_basis(adjoint(rows_in_order(state[0], ranks)), right_identity.columns());
  const Matrix right = rows_in_order(basis, argsort(column_order, kRowAxis));
  return {nan_where(has_failed, left), values, nan_where(has_failed, right)};
}

}  // namespace pumice::linalg
