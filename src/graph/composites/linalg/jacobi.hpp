// Eigenvalues of Hermitian matrices, and singular values, by Jacobi's method.
//
// A matrix with an infinity or a NaN gives NaN throughout, and leaves the others of its batch alone. The sign or phase
// of each vector is arbitrary, and need not be LAPACK's.
#pragma once

#include "graph/composites/linalg/matrix.hpp"

namespace pumice::linalg {

struct Eigensystem {
  Value values;    ///< A column, from the least to the greatest.
  Matrix vectors;  ///< As columns, of which there are none unless they were asked for.
};
/// Reads only the lower triangle.
Eigensystem hermitian_eigensystem(const Matrix& a, bool with_vectors = true);

/// How many singular vectors an m x n matrix has on each side: 0, min(m, n), or else m and n.
enum class SingularVectors : uint8_t { kNone, kReduced, kFull };

/// a = left diag(values) right^H
struct SingularSystem {
  Matrix left;
  Value values;  ///< A column, from the greatest to the least.
  Matrix right;
};
SingularSystem singular_system(const Matrix& a, SingularVectors vectors);

}  // namespace pumice::linalg
