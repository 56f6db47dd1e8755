// Matrix factorisations: StableHLO's own two, XLA's custom calls, and the calls of LAPACK that JAX makes for its CPU.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/linalg/elimination.hpp"
#include "graph/composites/linalg/householder.hpp"
#include "graph/composites/linalg/jacobi.hpp"
#include "graph/composites/linalg/schur.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

using linalg::Matrices;
using linalg::Matrix;

// The operands as matrices of f32 or f64, and the results in the type of the first operand again.
class Factorization {
 public:
  explicit Factorization(const OperationCall& call) : call_(call) {}

  Matrix matrix(size_t index = 0) const {
    const Matrix a = operand(index);
    linalg::require_matrices(a);
    return a;
  }
  Matrix square(size_t index = 0) const { return linalg::as_square(operand(index)); }
  /// An operand that is a batch of vectors.
  Matrix column(size_t index) const {
    return operand(index).map([](Value part) { return unsqueeze(part, {part.rank()}); });
  }
  /// Whether one of LAPACK's options, which are letters, is the first of its choices.
  bool is(std::string_view option, std::string_view choices) const { return letter(option, choices) == choices[0]; }
  char letter(std::string_view option, std::string_view choices) const {
    const int64_t code = call_.setting(option);
    require<ModelError>(code == static_cast<char>(code) && choices.find(static_cast<char>(code)) != choices.npos,
                        "{} is {}, but must be the code of a letter of {}", option, code, choices);
    return static_cast<char>(code);
  }

  Results results(const Matrices& all) const {
    Values parts;
    for (const Matrix& result : all) {
      for (const Value part : result.parts())
        parts.push_back(is_float(part.dtype()) ? cast(part, call_.operand_type(0).dtype) : part);
    }
    return parts;
  }

 private:
  Matrix operand(size_t index) const {
    return call_.operand_type(index).is_complex() ? Matrix(call_.complex(index)) : Matrix(widen(call_[index]));
  }

  const OperationCall& call_;
};

Matrix as_vector(const Matrix& column) {
  return column.map([](Value part) { return squeeze(part, {part.rank() - 1}); });
}
Matrix as_scalar(const Matrix& one_by_one) { return as_vector(as_vector(one_by_one)); }

// LAPACK's last result, `info`.
Matrix success(const Matrix& a) { return as_scalar(broadcast_to(index_scalar(a.builder(), 0), a.batch_of(1, 1))); }
Matrix first_zero(const Matrix& pivots) { return as_scalar(linalg::first_failure(equal(largest_part(pivots), 0))); }
Matrix first_nan(Value column) { return as_scalar(linalg::first_failure(is_nan(column))); }

// The matrices whose lower triangle says what this triangle of Hermitian ones does, and the way back.
Matrix as_lower(const Matrix& a, bool is_lower) { return is_lower ? a : adjoint(a); }

// As in XLA, a matrix that is not positive definite gives NaN throughout.
Results cholesky(const OperationCall& call) {
  const Factorization in(call);
  const bool is_lower = call.integer("lower", 0) != 0;
  const Matrix factor = linalg::cholesky(as_lower(in.square(), is_lower));
  const Value has_failed = linalg::first_failure(is_nan(diagonal(factor).real())) > 0;
  return in.results({as_lower(nan_where(has_failed, factor), is_lower)});
}

Results lapack_cholesky(const OperationCall& call) {
  const Factorization in(call);
  const bool is_lower = in.is("uplo", "LU");
  const Matrix a = as_lower(in.square(), is_lower);
  const Matrix factor = linalg::cholesky(a);
  return in.results(
      {as_lower(select(diagonal_offsets(a.real()) > 0, a, factor), is_lower), first_nan(diagonal(factor).real())});
}

// `operation` is N, T or C: the triangle itself, its transpose or its adjoint.
Results solve_triangular(const Factorization& in, linalg::TriangularSystem system, char operation) {
  const Matrix a = operation == 'N' ? in.square() : operation == 'T' ? transposed(in.square()) : adjoint(in.square());
  system.is_lower = system.is_lower == (operation == 'N');
  return in.results({linalg::solve_triangular(a, in.matrix(1), system)});
}

Results triangular_solve(const OperationCall& call) {
  const std::string_view word = call.word("transpose_a");
  require<ModelError>(word == "NO_TRANSPOSE" || word == "TRANSPOSE" || word == "ADJOINT", "{:?} is no transposition",
                      word);
  return solve_triangular(Factorization(call),
                          {.is_lower = call.integer("lower") != 0,
                           .is_on_left = call.integer("left_side") != 0,
                           .has_unit_diagonal = call.integer("unit_diagonal") != 0},
                          word == "ADJOINT" ? 'C' : word[0]);
}

Results lapack_triangular_solve(const OperationCall& call) {
  const Factorization in(call);
  // Older versions of JAX pass a factor for the right side, which is always 1.
  const std::optional<Scalar> factor = call.operand_count() > 2 ? uniform_value(call.complex(2).real) : std::nullopt;
  require<UnsupportedError>(call.operand_count() <= 2 || (factor && factor->real() == 1), "the factor must be 1");
  return solve_triangular(
      in,
      {.is_lower = in.is("uplo", "LU"), .is_on_left = in.is("side", "LR"), .has_unit_diagonal = in.is("diag", "UN")},
      in.letter("trans_x", "NTC"));
}

Results lapack_tridiagonal_solve(const OperationCall& call) {
  const Factorization in(call);
  const auto [x, pivots] = linalg::solve_tridiagonal(in.column(0), in.column(1), in.column(2), in.matrix(3));
  // The first three results are LAPACK's working memory.
  return in.results({as_vector(in.column(0)), as_vector(pivots), as_vector(in.column(2)), x, first_zero(pivots)});
}

Results lu(const OperationCall& call) {
  const Factorization in(call);
  const auto [packed, pivots] = linalg::lu(in.matrix());
  return in.results({packed, as_vector(pivots), as_vector(linalg::permutation_of(pivots, packed.rows()))});
}

Results lapack_lu(const OperationCall& call) {
  const Factorization in(call);
  const auto [packed, pivots] = linalg::lu(in.matrix());
  return in.results({packed, as_vector(pivots + 1), first_zero(diagonal(packed))});
}

Results qr(const OperationCall& call) {
  const Factorization in(call);
  const auto [packed, taus] = linalg::qr(in.matrix());
  return in.results({packed, as_vector(taus)});
}

Results lapack_pivoted_qr(const OperationCall& call) {
  const Factorization in(call);
  Value goes_first = call[1];
  while (is_view(goes_first.node().primitive)) goes_first = goes_first.operand(0);
  require<UnsupportedError>(
      call.builder().is_constant(goes_first) &&
          std::ranges::none_of(call.builder().require_constant(goes_first).integers(), std::identity()),
      "no column can be chosen to go first");
  const auto [reflectors, order] = linalg::pivoted_qr(in.matrix());
  return in.results({reflectors.packed, as_vector(order + 1), as_vector(reflectors.taus)});
}

Results reflector_product(const OperationCall& call) {
  const Factorization in(call);
  return in.results({linalg::reflector_product({in.matrix(), in.column(1)}, in.matrix().columns())});
}

Results lapack_apply_reflectors(const OperationCall& call) {
  const Factorization in(call);
  const linalg::Reflectors reflectors{in.matrix(), in.column(1)};
  const bool is_adjoint = call.setting("transpose") != 0;
  return in.results({call.setting("left") != 0
                         ? apply_reflectors(reflectors, in.matrix(2), is_adjoint)
                         : adjoint(apply_reflectors(reflectors, adjoint(in.matrix(2)), !is_adjoint))});
}

Results lapack_hessenberg(const OperationCall& call) {
  const Factorization in(call);
  require<UnsupportedError>(call.setting("low") == 1 && in.square().rows() == call.setting("high"),
                            "only a whole matrix can be reduced");
  const auto [packed, taus] = linalg::hessenberg(in.square());
  return in.results({packed, as_vector(taus), success(packed)});
}

// For the upper triangle LAPACK starts from the last column, which is to work on the rotated matrix.
Results lapack_tridiagonalize(const OperationCall& call) {
  const Factorization in(call);
  const bool is_lower = in.is("uplo", "LU");
  const auto turned = [&](const Matrix& x) { return is_lower ? x : rotated(x); };
  const Matrix a = turned(in.square());
  const auto [reduced, taus] = linalg::hessenberg(hermitian_from_lower(a));
  const Value offsets = diagonal_offsets(a.real());
  const Matrix packed = select(offsets > 0, a, select(offsets < 0, reduced, reduced.real()));
  const Value below = slice(reduced.real(), linalg::kRowAxis, {a.rows() - taus.rows(), taus.rows(), 1});
  return in.results({turned(packed), as_vector(turned(linalg::diagonal(reduced.real()))),
                     as_vector(turned(linalg::diagonal(below))), as_vector(turned(taus)), success(a)});
}

// Its configuration is "lower,sort,iterations,tolerance". To sort and to converge serves all of those.
Results hermitian_eigensystem(const OperationCall& call) {
  const Factorization in(call);
  const bool is_lower = call.word("backend_config").starts_with('1');
  const auto [values, vectors] = linalg::hermitian_eigensystem(as_lower(in.square(), is_lower));
  return in.results({vectors, as_vector(values)});
}

Results lapack_hermitian_eigensystem(const OperationCall& call) {
  const Factorization in(call);
  const bool with_vectors = in.is("mode", "VN");
  const auto [values, vectors] =
      linalg::hermitian_eigensystem(as_lower(in.square(), in.is("uplo", "LU")), with_vectors);
  return in.results({with_vectors ? vectors : in.square(), as_vector(values), first_nan(values)});
}

Results lapack_singular_system(const OperationCall& call) {
  using enum linalg::SingularVectors;
  const Factorization in(call);
  const Matrix a = in.matrix();
  const char mode = in.letter("mode", "ASN");
  const auto [left, values, right] = singular_system(a, mode == 'A' ? kFull : mode == 'S' ? kReduced : kNone);
  if (mode != 'N') return in.results({a, as_vector(values), left, adjoint(right), first_nan(values)});
  const auto unused = [&](size_t result) {
    return a.like(broadcast_to(scalar_like(a.real(), 0), call.result_shape(result)));
  };
  return in.results({a, as_vector(values), unused(2), unused(3), first_nan(values)});
}

// For a real matrix, LAPACK gives the two parts of the values as two results. A complex result is just those.
Results lapack_eigensystem(const OperationCall& call) {
  const Factorization in(call);
  const auto [values, left, right] = linalg::eigensystem(in.square());
  const Matrix unused = left.zeros(left.rows(), left.columns());
  return in.results({as_vector(values), in.is("compute_left", "VN") ? left : unused,
                     in.is("compute_right", "VN") ? right : unused, first_nan(values.real())});
}

Results lapack_schur(const OperationCall& call) {
  const Factorization in(call);
  require<UnsupportedError>(in.is("sort", "NS"), "the eigenvalues cannot be sorted");
  const auto [form, vectors, values] = linalg::schur(in.square());
  return in.results({form, vectors, as_vector(values), success(form), first_nan(values.real())});
}

// LAPACK's names are without the letter of their type.
constexpr auto kOperators = std::to_array<Operator>({
    {"cholesky", cholesky},
    {"triangular_solve", triangular_solve},
    {"@LuDecomposition", lu},
    {"@Qr", qr},
    {"@ProductOfElementaryHouseholderReflectors", reflector_product},
    {"@Eigh", hermitian_eigensystem},

    {"@lapack_potrf_ffi", lapack_cholesky},
    {"@lapack_trsm_ffi", lapack_triangular_solve},
    {"@lapack_gtsv_ffi", lapack_tridiagonal_solve},
    {"@lapack_getrf_ffi", lapack_lu},
    {"@lapack_geqrf_ffi", qr},
    {"@lapack_geqp3_ffi", lapack_pivoted_qr},
    {"@lapack_orgqr_ffi", reflector_product},
    {"@lapack_ungqr_ffi", reflector_product},
    {"@lapack_ormqr_ffi", lapack_apply_reflectors},
    {"@lapack_unmqr_ffi", lapack_apply_reflectors},
    {"@lapack_gehrd_ffi", lapack_hessenberg},
    {"@lapack_sytrd_ffi", lapack_tridiagonalize},
    {"@lapack_hetrd_ffi", lapack_tridiagonalize},
    {"@lapack_syevd_ffi", lapack_hermitian_eigensystem},
    {"@lapack_heevd_ffi", lapack_hermitian_eigensystem},
    {"@lapack_gesdd_ffi", lapack_singular_system},
    {"@lapack_gesvd_ffi", lapack_singular_system},
    {"@lapack_geev_ffi", lapack_eigensystem},
    {"@lapack_gees_ffi", lapack_schur},
});

}  // namespace

std::span<const Operator> linear_algebra_operators() { return kOperators; }

}  // namespace pumice::stablehlo
