// Batches of real or complex matrices, so that each factorisation is written once for both.
//
// The factorisations are loops of elementwise work and sums along rows. They use no matmul, whose operands `precision`
// may narrow to 16 bits.
#pragma once

#include "graph/composites/complex.hpp"
#include "graph/composites/loops.hpp"

namespace pumice::linalg {

/// The last two axes are the rows and the columns. Vectors and scalars keep both, with size 1, and so broadcast.
class Matrix {
 public:
  Matrix(Value real) : parts_{real} {}                       // NOLINT(google-explicit-constructor)
  Matrix(const Complex& z) : parts_{z.real, z.imaginary} {}  // NOLINT(google-explicit-constructor)
  /// The real part, and perhaps the imaginary one.
  explicit Matrix(Values parts) : parts_(std::move(parts)) {}

  const Values& parts() const { return parts_; }
  bool is_complex() const { return parts_.size() == 2; }
  Value real() const { return parts_[0]; }
  Value imaginary() const;
  Complex complex() const { return {real(), imaginary()}; }

  Builder& builder() const { return real().builder(); }
  Size rows() const { return real().size(-2); }
  Size columns() const { return real().size(-1); }
  /// The shape of as many matrices of another size.
  Shape batch_of(const Size& rows, const Size& columns) const;
  /// Each element's row or column, as i32.
  Value row_numbers() const;
  Value column_numbers() const;

  /// Applies a function that only moves, adds or scales elements to each part.
  Matrix map(const std::function<Value(Value)>& linear) const;
  /// These real numbers, as complex ones if this is.
  Matrix like(Value real) const;
  Matrix zeros(const Size& rows, const Size& columns) const;
  Matrix identity(const Size& rows, const Size& columns) const;

  // All of these work on each element. As hidden friends they do not compete with the operators on values.
  friend Matrix operator+(const Matrix& a, const Matrix& b) { return a.combined(ScalarOp::kAdd, b); }
  friend Matrix operator-(const Matrix& a, const Matrix& b) { return a.combined(ScalarOp::kSub, b); }
  friend Matrix operator*(const Matrix& a, const Matrix& b) { return a.combined(ScalarOp::kMul, b); }
  friend Matrix operator/(const Matrix& a, const Matrix& b) { return a.combined(ScalarOp::kDiv, b); }
  friend Matrix select(Value condition, const Matrix& a, const Matrix& b) { return a.selected(condition, b); }

 private:
  Matrix combined(ScalarOp op, const Matrix& other) const;
  Matrix selected(Value condition, const Matrix& otherwise) const;

  Values parts_;
};

using Matrices = std::vector<Matrix>;

inline constexpr int kRowAxis = -2;
inline constexpr int kColumnAxis = -1;

/// Throws ModelError unless these are matrices of f32 or f64.
void require_matrices(const Matrix& a);
/// The same, for square ones. Gives them with one size for both axes.
Matrix as_square(const Matrix& a);
/// `b` with the batch of `a` and so many rows. Throws ModelError if it cannot have those, or is of another type.
Matrix as_operand_beside(const Matrix& a, const Matrix& b, const Size& rows);

Matrix conjugate(const Matrix& a);
Matrix transposed(const Matrix& a);
inline Matrix adjoint(const Matrix& a) { return conjugate(transposed(a)); }
/// The top left corner.
Matrix corner(const Matrix& a, const Size& rows, const Size& columns);
/// All must be real, or all complex.
Matrix side_by_side(const Matrices& blocks);
/// The rows and the columns in the opposite order, which exchanges the two triangles.
Matrix rotated(const Matrix& a);
/// The main diagonal, as a column.
Matrix diagonal(const Matrix& a);
/// The Hermitian matrices that have this lower triangle.
Matrix hermitian_from_lower(const Matrix& a);

/// Zero where the condition is false.
Matrix masked(Value condition, const Matrix& a);
/// NaN in each part where the condition is true.
Matrix nan_where(Value condition, const Matrix& a);
Matrix sum(const Matrix& a, int axis);

Value squared_magnitude(const Matrix& a);
/// The greater magnitude of the two parts.
Value largest_part(const Matrix& a);
/// A power of two near a magnitude. To divide by it is exact, and keeps squares from overflowing or vanishing.
Value scale_near(Value magnitude);
/// The Euclidean length of each row, whatever its scale.
Value row_lengths(const Matrix& a);

struct Normalized {
  Matrix matrix;  ///< Its largest element is near 1. It is zero if the original is not finite.
  Value scale;
  Value is_finite;
};
Normalized normalized(const Matrix& a);
/// In a normalised matrix, what is too close to underflow to be worked on.
inline double negligible_size(Value x) { return x.dtype() == DType::kF64 ? 1e-290 : 1e-30; }
inline double epsilon_of(Value x) { return x.dtype() == DType::kF64 ? 0x1p-52 : 0x1p-23; }

/// The row or column at an i32 index, which is a scalar or has elements for each matrix.
Matrix line_at(const Matrix& a, int axis, Value index);
/// Replaces those.
Matrix with_line(const Matrix& a, int axis, Value index, const Matrix& line);
Matrix with_rows_swapped(const Matrix& a, Value first, Value second);
/// Row `i` of the result is row `order[i]`. The order is a column.
Matrix rows_in_order(const Matrix& a, Value order);

/// As `repeat` and `repeat_while`. What the body gives is broadcast to the carried shapes.
Matrices iterate(const Size& steps, const Matrices& carried, const Matrices& fixed,
                 const std::function<Matrices(Value step, const Matrices& carried, const Matrices& fixed)>& body);
Matrices iterate_while(const Matrices& carried, const Matrices& fixed,
                       const std::function<Matrices(const Matrices& carried, const Matrices& fixed)>& body);

}  // namespace pumice::linalg
