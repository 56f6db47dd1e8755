// Gaussian elimination and its kin: LU and Cholesky factors, and triangular and tridiagonal systems.
#pragma once

#include "graph/composites/linalg/matrix.hpp"

namespace pumice::linalg {

struct LuFactors {
  Matrix packed;  ///< U, and below the diagonal L, whose own diagonal is 1.
  Value pivots;   ///< i32 [min(m, n), 1]: the row that each step exchanged its own with, counted from 0.
};
/// With partial pivoting, and the pivots that LAPACK chooses. A singular matrix leaves a zero on the diagonal.
LuFactors lu(const Matrix& a);
/// The column of row numbers that the exchanges make of 0, 1, 2, ...
Value permutation_of(Value pivots, const Size& rows);
/// Solves a x = b, or with `is_adjoint` a^H x = b.
Matrix solve_with_lu(const LuFactors& factors, const Matrix& b, bool is_adjoint = false);
/// [1, 1]
Value determinant(const LuFactors& real_factors);

/// The lower factor, from the lower triangle. If a leading minor is not positive, its column and all later are NaN.
Matrix cholesky(const Matrix& a);

/// LAPACK's `info`, as i32 [1, 1]: where a column of booleans is first true, counted from 1, or else 0.
Value first_failure(Value has_failed);

struct TriangularSystem {
  bool is_lower = true;
  bool is_on_left = true;  ///< a x = b, and not x a = b.
  bool has_unit_diagonal = false;
};
/// The other triangle is not read.
Matrix solve_triangular(const Matrix& a, const Matrix& b, const TriangularSystem& system);

struct TridiagonalSolution {
  Matrix x;
  Matrix pivots;  ///< A column, with a zero if the matrix is singular.
};
/// With partial pivoting. Row `i` of the matrix is below[i], on[i], above[i], each of which is a column.
TridiagonalSolution solve_tridiagonal(const Matrix& below, const Matrix& on, const Matrix& above, const Matrix& b);

}  // namespace pumice::linalg
