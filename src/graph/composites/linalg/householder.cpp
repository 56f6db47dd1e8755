// Factorisations by Householder reflectors. The loops carry transposes, so that the sums of a reflection run along
// rows.
#include "graph/composites/linalg/householder.hpp"

#include "base/check.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::linalg {
namespace {

Matrix unpacked_vector(const Matrix& packed_row, Value head) {
  const Value place = packed_row.column_numbers();
  return select(place > head, packed_row, cast(equal(place, head), packed_row.real().dtype()));
}

// Packs the reflection of row `k`, and applies it to the later rows.
Matrix reflect_from(const Matrix& rows, Value k, const Reflection& reflection) {
  const auto& [vector, tau] = reflection.reflector;
  return select(rows.row_numbers() > k, reflect_rows(rows, vector, conjugate(tau)),
                select(equal(rows.row_numbers(), k), reflection.packed_row, rows));
}

}  // namespace

Reflection annihilate(const Matrix& x, Value head) {
  const Value place = x.column_numbers();
  const Matrix first = line_at(x, kColumnAxis, head);
  const Value largest_of_rest = reduce(ScalarOp::kMax, select(place > head, largest_part(x), 0), {kColumnAxis});
  const Value scale = scale_near(maximum(largest_of_rest, largest_part(first)));
  const Matrix alpha = first / scale;
  const Matrix scaled = x / scale;
  const Value length = sqrt(reduce(ScalarOp::kAdd, select(place >= head, squared_magnitude(scaled), 0), {kColumnAxis}));
  const Value beta = -copy_sign(length, first.real());  // so that alpha - beta does not cancel

  const Value is_needed = ~(equal(largest_of_rest, 0) & equal(first.imaginary(), 0));
  const Matrix reflected = select(place > head, scaled / (alpha - beta), beta * scale);
  const Matrix packed_row = select(is_needed & (place >= head), reflected, x);
  return {{unpacked_vector(packed_row, head), masked(is_needed, (beta - alpha) / beta)}, packed_row};
}

Matrix reflect_rows(const Matrix& rows, const Matrix& vector, const Matrix& tau) {
  return rows - tau * sum(rows * conjugate(vector), kColumnAxis) * vector;
}

Reflectors qr(const Matrix& a) {
  require_matrices(a);
  const Size steps = min(a.rows(), a.columns());
  const auto step = [](Value k, const Matrices& now, const Matrices& /*fixed*/) -> Matrices {
    const Reflection reflection = annihilate(line_at(now[0], kRowAxis, k), k);
    return {reflect_from(now[0], k, reflection), with_line(now[1], kRowAxis, k, reflection.reflector.tau)};
  };
  const Matrices last = iterate(steps, {transposed(a), a.zeros(steps, 1)}, {}, step);
  return {transposed(last[0]), last[1]};
}

PivotedReflectors pivoted_qr(const Matrix& a) {
  require_matrices(a);
  const Size steps = min(a.rows(), a.columns());
  const auto step = [](Value k, const Matrices& now, const Matrices& /*fixed*/) -> Matrices {
    const Matrix& rows = now[0];
    const Value lengths = select(rows.row_numbers() >= k, row_lengths(masked(rows.column_numbers() >= k, rows)), -1);
    const Value longest = position_of_extreme(ScalarOp::kMax, lengths, kRowAxis, false);
    const Reflection reflection = annihilate(line_at(rows, kRowAxis, longest), k);
    return {reflect_from(with_rows_swapped(rows, k, longest), k, reflection),
            with_line(now[1], kRowAxis, k, reflection.reflector.tau), with_rows_swapped(now[2], k, longest)};
  };
  const Value in_order = broadcast_to(transposed(a).row_numbers(), a.batch_of(a.columns(), 1));
  const Matrices last = iterate(steps, {transposed(a), a.zeros(steps, 1), in_order}, {}, step);
  return {{transposed(last[0]), last[1]}, last[2].real()};
}

Matrix apply_reflectors(const Reflectors& reflectors, const Matrix& c, bool is_adjoint) {
  const Matrix& packed = reflectors.packed;
  require_matrices(packed);
  require_matrices(reflectors.taus);
  const Size count = reflectors.taus.rows();
  require<ModelError>(packed.builder().assume_at_most(count, min(packed.rows(), packed.columns())),
                      "{} cannot hold {} reflectors", packed.real().type(), count);
  const auto step = [&](Value turn, const Matrices& now, const Matrices& fixed) -> Matrices {
    const Value k = is_adjoint ? turn : index_scalar(turn.builder(), count - 1) - turn;
    const Matrix tau = line_at(fixed[1], kRowAxis, k);
    const Matrix vector = unpacked_vector(line_at(fixed[0], kRowAxis, k), k);
    return {reflect_rows(now[0], vector, is_adjoint ? conjugate(tau) : tau)};
  };
  const Matrices fixed{transposed(packed), as_operand_beside(packed, reflectors.taus, count)};
  return transposed(iterate(count, {transposed(as_operand_beside(packed, c, packed.rows()))}, fixed, step)[0]);
}

Matrix reflector_product(const Reflectors& reflectors, const Size& columns) {
  require_matrices(reflectors.packed);
  return apply_reflectors(reflectors, reflectors.packed.identity(reflectors.packed.rows(), columns));
}

Reflectors hessenberg(const Matrix& a) {
  const Matrix square = as_square(a);
  const Size steps = max(square.rows() - 1, 0);
  const auto step = [](Value k, const Matrices& now, const Matrices& /*fixed*/) -> Matrices {
    const Reflection reflection = annihilate(line_at(now[0], kRowAxis, k), k + 1);
    const auto& [vector, tau] = reflection.reflector;
    const Matrix half_done = transposed(reflect_from(now[0], k, reflection));
    return {transposed(reflect_rows(half_done, conjugate(vector), tau)), with_line(now[1], kRowAxis, k, tau)};
  };
  const Matrices last = iterate(steps, {transposed(square), square.zeros(steps, 1)}, {}, step);
  return {transposed(last[0]), last[1]};
}

}  // namespace pumice::linalg
