// Schur forms and eigenvectors of general matrices.
//
// A matrix with an infinity or a NaN gives NaN throughout. The order of the eigenvalues need not be LAPACK's.
#pragma once

#include "graph/composites/linalg/matrix.hpp"

namespace pumice::linalg {

/// a = vectors form vectors^H
struct SchurForm {
  /// Upper triangular. A real one has a 2 x 2 block, with equal diagonal elements, for each pair of complex values.
  Matrix form;
  Matrix vectors;
  Matrix values;  ///< A complex column. Of a conjugate pair, the one above the real axis comes first.
};
SchurForm schur(const Matrix& a);

/// All complex. Each vector has length 1, and its largest element is real. The real values of a real matrix have real
/// vectors, and its pairs have conjugate ones.
struct GeneralEigensystem {
  Matrix values;
  Matrix left;
  Matrix right;
};
GeneralEigensystem eigensystem(const Matrix& a);

}  // namespace pumice::linalg
