// The part of pumice._graph that has the matrix factorisations, for real matrices, and the special functions.
#include "python/numerics.hpp"

#include "graph/composites/bessel.hpp"
#include "graph/composites/linalg/elimination.hpp"
#include "graph/composites/linalg/householder.hpp"
#include "graph/composites/linalg/jacobi.hpp"
#include "graph/composites/special.hpp"
#include "python/building.hpp"

namespace pumice::python {
namespace {

nb::object real_parts(const linalg::Matrices& matrices) {
  Values values;
  for (const linalg::Matrix& matrix : matrices) values.push_back(matrix.real());
  return nb::tuple(nb::cast(values));
}

void bind_elimination(nb::module_& module) {
  module.def(
      "lu", +[](Value a) {
        const auto [packed, pivots] = linalg::lu(a);
        return real_parts({packed, pivots});
      });
  module.def("permutation_of", linalg::permutation_of);
  module.def(
      "solve_with_lu", +[](Value packed, Value pivots, Value b, bool is_transposed) {
        return linalg::solve_with_lu({packed, pivots}, b, is_transposed).real();
      });
  module.def("cholesky", +[](Value a) { return linalg::cholesky(a).real(); });
  module.def(
      "solve_triangular", +[](Value a, Value b, bool is_lower, bool is_on_left, bool has_unit_diagonal) {
        return linalg::solve_triangular(a, b, {is_lower, is_on_left, has_unit_diagonal}).real();
      });
  module.def("diagonal", +[](Value a) { return linalg::diagonal(a).real(); });
  module.def("first_failure", linalg::first_failure);
}

void bind_orthogonal_factors(nb::module_& module) {
  module.def(
      "qr", +[](Value a) {
        const auto [packed, taus] = linalg::qr(a);
        return real_parts({packed, taus});
      });
  module.def(
      "apply_reflectors", +[](Value packed, Value taus, Value c, bool is_transposed) {
        return linalg::apply_reflectors({packed, taus}, c, is_transposed).real();
      });
  module.def(
      "reflector_product", +[](Value packed, Value taus, const Size& columns) {
        return linalg::reflector_product({packed, taus}, columns).real();
      });
  module.def(
      "symmetric_eigensystem", +[](Value a, bool with_vectors) {
        const auto [values, vectors] = linalg::hermitian_eigensystem(a, with_vectors);
        return real_parts({values, vectors});
      });
  module.def(
      "singular_system", +[](Value a, bool with_vectors, bool is_full) {
        using enum linalg::SingularVectors;
        const auto [left, values, right] = linalg::singular_system(a, !with_vectors ? kNone
                                                                      : is_full     ? kFull
                                                                                    : kReduced);
        return real_parts({left, values, right});
      });
}

void bind_special_functions(nb::module_& module) {
  module.def("scaled_erfc", scaled_erfc);
  module.def("log_normal_cdf", log_normal_cdf);
  module.def("inverse_normal_cdf", inverse_normal_cdf);
  module.def("log_gamma", log_gamma);
  module.def("digamma", digamma);
  module.def("polygamma", polygamma);
  module.def("hurwitz_zeta", hurwitz_zeta);
  module.def(
      "incomplete_gamma", +[](Value a, Value x) {
        const auto [lower, upper] = incomplete_gamma(a, x);
        return real_parts({lower, upper});
      });
  module.def("bessel_j", bessel_j);
  module.def("bessel_y", bessel_y);
  module.def("bessel_i", bessel_i);
  module.def("bessel_k", bessel_k);
  module.def("airy_ai", airy_ai);
}

}  // namespace

void bind_numerics(nb::module_& module) {
  for (const auto bind : {bind_elimination, bind_orthogonal_factors, bind_special_functions}) bind(module);
}

}  // namespace pumice::python
