// Factorisations by Householder reflectors, with LAPACK's signs and in its packed form.
#pragma once

#include "graph/composites/linalg/matrix.hpp"

namespace pumice::linalg {

/// I - tau v v^H
struct Reflector {
  Matrix vector;  ///< A row.
  Matrix tau;
};

struct Reflection {
  Reflector reflector;
  Matrix packed_row;  ///< The reflected row, with the vector in place of its new zeros.
};
/// The reflector whose adjoint leaves a real number at `head` of the row `x`, and zeros after it.
Reflection annihilate(const Matrix& x, Value head);
/// Takes each row for a column vector, and multiplies it by I - tau v v^H.
Matrix reflect_rows(const Matrix& rows, const Matrix& vector, const Matrix& tau);

/// Q is the product of I - taus[k] v v^H over k = 0, 1, 2, ..., where v has k zeros, a 1, and then the rest of column
/// k.
struct Reflectors {
  Matrix packed;  ///< R, and below the diagonal the vectors.
  Matrix taus;    ///< A column.
};

Reflectors qr(const Matrix& a);

struct PivotedReflectors {
  Reflectors reflectors;
  Value order;  ///< i32 [n, 1]: which column of `a` each column of Q R is.
};
/// Each step takes the longest column that is left, so the magnitudes on R's diagonal fall.
PivotedReflectors pivoted_qr(const Matrix& a);

/// Q c, or with `is_adjoint` Q^H c.
Matrix apply_reflectors(const Reflectors& reflectors, const Matrix& c, bool is_adjoint = false);
/// The first columns of Q.
Matrix reflector_product(const Reflectors& reflectors, const Size& columns);

/// Q^H a Q, which is zero below the first subdiagonal, and tridiagonal for a Hermitian `a`. The vectors, which start
/// one row lower than QR's, are stored in place of those zeros.
Reflectors hessenberg(const Matrix& a);

}  // namespace pumice::linalg
