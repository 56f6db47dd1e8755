// Batches of real or complex matrices.
#include "graph/composites/linalg/matrix.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::linalg {
namespace {

Values parts_in_a_row(const Matrices& matrices) {
  Values parts;
  for (const Matrix& matrix : matrices) std::ranges::copy(matrix.parts(), std::back_inserter(parts));
  return parts;
}

// Undoes `parts_in_a_row`.
Matrices regrouped(const Values& parts, const Matrices& models) {
  Matrices matrices;
  auto next = parts.begin();
  for (const Matrix& model : models) {
    matrices.emplace_back(Values(next, next + std::ssize(model.parts())));
    next += std::ssize(model.parts());
  }
  return matrices;
}

Values parts_to_carry(Matrices next, const Matrices& models) {
  for (size_t i = 0; i < next.size(); ++i) {
    if (models[i].is_complex()) next[i] = next[i].complex();
    next[i] = next[i].map([&](Value part) { return broadcast_to(part, models[i].real().shape()); });
  }
  return parts_in_a_row(next);
}

}  // namespace

Value Matrix::imaginary() const {
  return is_complex() ? parts_[1] : broadcast_to(scalar_like(real(), 0), real().shape());
}

Shape Matrix::batch_of(const Size& rows, const Size& columns) const {
  return joined(sizes_between(real(), 0, real().axis(kRowAxis)), {rows, columns});
}

Value Matrix::row_numbers() const { return positions(real(), kRowAxis); }
Value Matrix::column_numbers() const { return positions(real(), kColumnAxis); }

Matrix Matrix::map(const std::function<Value(Value)>& linear) const {
  Values parts = parts_;
  for (Value& part : parts) part = linear(part);
  return Matrix(std::move(parts));
}

Matrix Matrix::like(Value real) const { return is_complex() ? Matrix(Matrix(real).complex()) : Matrix(real); }

Matrix Matrix::zeros(const Size& rows, const Size& columns) const {
  return like(broadcast_to(scalar_like(real(), 0), batch_of(rows, columns)));
}

Matrix Matrix::identity(const Size& rows, const Size& columns) const {
  const Value zero = zeros(rows, columns).real();
  return like(select(equal(diagonal_offsets(zero), 0), 1, zero));
}

Matrix Matrix::combined(ScalarOp op, const Matrix& other) const {
  const bool scales = op == ScalarOp::kMul || op == ScalarOp::kDiv;
  if (!other.is_complex() && (scales || !is_complex()))
    return map([&](Value part) { return binary(op, part, other.real()); });
  if (op == ScalarOp::kMul) return is_complex() ? Matrix(complex() * other.complex()) : other * *this;
  if (op == ScalarOp::kDiv) return complex() / other.complex();
  return Complex{binary(op, real(), other.real()), binary(op, imaginary(), other.imaginary())};
}

Matrix Matrix::selected(Value condition, const Matrix& otherwise) const {
  if (is_complex() || otherwise.is_complex()) return pumice::select(condition, complex(), otherwise.complex());
  return pumice::select(condition, real(), otherwise.real());
}

void require_matrices(const Matrix& a) {
  const Value x = a.real();
  require<ModelError>(x.rank() >= 2 && (x.dtype() == DType::kF32 || x.dtype() == DType::kF64),
                      "the input is {}, which is no batch of matrices of f32 or f64", x.type());
}

Matrix as_square(const Matrix& a) {
  require_matrices(a);
  require<ModelError>(a.builder().assume_equal(a.rows(), a.columns()), "{} are not square matrices", a.real().type());
  return a.map([&](Value part) { return reshape(part, a.batch_of(a.rows(), a.rows())); });
}

Matrix as_operand_beside(const Matrix& a, const Matrix& b, const Size& rows) {
  require_matrices(b);
  const Shape shape = a.batch_of(rows, b.columns());
  const auto can_be_equal = [&](const Size& x, const Size& y) { return a.builder().assume_equal(x, y); };
  require<ModelError>(a.real().dtype() == b.real().dtype() && a.is_complex() == b.is_complex() &&
                          std::ranges::equal(b.real().shape(), shape, can_be_equal),
                      "{} does not suit {}", b.real().type(), a.real().type());
  return b.map([&](Value part) { return reshape(part, shape); });
}

Matrix conjugate(const Matrix& a) { return a.is_complex() ? Matrix(pumice::conjugate(a.complex())) : a; }

Matrix transposed(const Matrix& a) {
  return a.map([](Value part) { return swap_axes(part, kRowAxis, kColumnAxis); });
}

Matrix corner(const Matrix& a, const Size& rows, const Size& columns) {
  return a.map([&](Value part) { return slice(slice(part, kRowAxis, {0, rows, 1}), kColumnAxis, {0, columns, 1}); });
}

Matrix side_by_side(const Matrices& blocks) {
  Values parts;
  for (size_t part = 0; part < blocks.at(0).parts().size(); ++part) {
    Values pieces;
    for (const Matrix& block : blocks) pieces.push_back(block.parts().at(part));
    parts.push_back(concat(pieces, kColumnAxis));
  }
  return Matrix(parts);
}

Matrix rotated(const Matrix& a) {
  return a.map([](Value part) { return reverse(reverse(part, kRowAxis), kColumnAxis); });
}

Matrix diagonal(const Matrix& a) {
  const Size count = min(a.rows(), a.columns());
  return sum(corner(masked(equal(diagonal_offsets(a.real()), 0), a), count, count), kColumnAxis);
}

Matrix hermitian_from_lower(const Matrix& a) {
  const Value offsets = diagonal_offsets(a.real());
  return select(offsets < 0, a, select(offsets > 0, adjoint(a), a.real()));
}

Matrix masked(Value condition, const Matrix& a) {
  return a.map([&](Value part) { return select(condition, part, 0); });
}

Matrix nan_where(Value condition, const Matrix& a) {
  return a.map([&](Value part) { return select(condition, NAN, part); });
}

Matrix sum(const Matrix& a, int axis) {
  return a.map([&](Value part) { return reduce(ScalarOp::kAdd, part, {axis}); });
}

Value squared_magnitude(const Matrix& a) {
  const Value square = a.real() * a.real();
  return a.is_complex() ? square + a.imaginary() * a.imaginary() : square;
}

Value largest_part(const Matrix& a) {
  return a.is_complex() ? maximum(abs(a.real()), abs(a.imaginary())) : abs(a.real());
}

Value scale_near(Value magnitude) {
  // The reciprocal must be a normal number too, or a GPU divides wrongly.
  const bool is_double = magnitude.dtype() == DType::kF64;
  const double limit = std::ldexp(1, is_double ? 1020 : 124);
  const int fraction_bits = is_double ? 52 : 23;
  const Value bits = bitcast(clamp(magnitude, 1 / limit, limit), integer_of_width(magnitude.dtype(), false));
  return bitcast(binary(ScalarOp::kShiftLeft, shifted_right(bits, fraction_bits), fraction_bits), magnitude.dtype());
}

Value row_lengths(const Matrix& a) {
  const Value scale = scale_near(reduce(ScalarOp::kMax, largest_part(a), {kColumnAxis}));
  return sqrt(reduce(ScalarOp::kAdd, squared_magnitude(a / scale), {kColumnAxis})) * scale;
}

Normalized normalized(const Matrix& a) {
  const Value largest = reduce(ScalarOp::kMax, largest_part(a), {kRowAxis, kColumnAxis});
  const Value scale = scale_near(largest);
  const Value is_finite = largest < INFINITY;
  return {masked(is_finite, a / scale), scale, is_finite};
}

Matrix line_at(const Matrix& a, int axis, Value index) {
  return a.map([&](Value part) {
    return index.rank() == 0 ? gather(part, flat(index), axis, op::Gather::Bounds::kClamped)
                             : gather_along(part, index, axis);
  });
}

Matrix with_line(const Matrix& a, int axis, Value index, const Matrix& line) {
  const Value real = scatter(a.real(), index, line.real(), axis);
  return a.is_complex() ? Matrix(Complex{real, scatter(a.imaginary(), index, line.imaginary(), axis)}) : real;
}

Matrix with_rows_swapped(const Matrix& a, Value first, Value second) {
  return select(equal(a.row_numbers(), first), line_at(a, kRowAxis, second),
                select(equal(a.row_numbers(), second), line_at(a, kRowAxis, first), a));
}

Matrix rows_in_order(const Matrix& a, Value order) {
  return a.map([&](Value part) { return gather_along(part, order, kRowAxis); });
}

Matrices iterate(const Size& steps, const Matrices& carried, const Matrices& fixed,
                 const std::function<Matrices(Value, const Matrices&, const Matrices&)>& body) {
  if (steps == 0 || element_count(carried.at(0).real().shape()) == 0) return carried;
  const auto on_parts = [&](Value step, const Values& now, const Values& inputs) {
    return parts_to_carry(body(step, regrouped(now, carried), regrouped(inputs, fixed)), carried);
  };
  return regrouped(repeat(carried[0].builder(), steps, parts_in_a_row(carried), parts_in_a_row(fixed), on_parts),
                   carried);
}

Matrices iterate_while(const Matrices& carried, const Matrices& fixed,
                       const std::function<Matrices(const Matrices&, const Matrices&)>& body) {
  const auto on_parts = [&](const Values& now, const Values& inputs) {
    return parts_to_carry(body(regrouped(now, carried), regrouped(inputs, fixed)), carried);
  };
  return regrouped(repeat_while(parts_in_a_row(carried), parts_in_a_row(fixed), on_parts), carried);
}

}  // namespace pumice::linalg
