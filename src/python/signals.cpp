// The part of pumice._graph for signals and images. A complex tensor crosses as a sequence of its two parts.
#include "python/signals.hpp"

#include <string>

#include "graph/composites/bits.hpp"
#include "graph/composites/fourier.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/regions.hpp"
#include "graph/composites/resampling.hpp"
#include "graph/composites/shapes.hpp"
#include "python/building.hpp"

namespace pumice::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

Complex joined(const Values& parts) { return {parts.at(0), parts.at(1)}; }
Values parts_of(const Complex& z) { return {z.real, z.imaginary}; }

void bind_complex(nb::module_& module) {
  using Unary = Complex (*)(const Complex&);
  for (const auto& [name, function] : std::initializer_list<std::pair<std::string, Unary>>{{"reciprocal", reciprocal},
                                                                                           {"sign", sign},
                                                                                           {"sqrt", sqrt},
                                                                                           {"exp", exp},
                                                                                           {"expm1", expm1},
                                                                                           {"log", log},
                                                                                           {"log1p", log1p},
                                                                                           {"logistic", logistic},
                                                                                           {"sin", sin},
                                                                                           {"cos", cos},
                                                                                           {"tan", tan},
                                                                                           {"sinh", sinh},
                                                                                           {"cosh", cosh},
                                                                                           {"tanh", tanh},
                                                                                           {"asin", asin},
                                                                                           {"acos", acos},
                                                                                           {"atan", atan},
                                                                                           {"asinh", asinh},
                                                                                           {"acosh", acosh},
                                                                                           {"atanh", atanh}}) {
    module.def(("complex_" + name).c_str(), [function](const Values& z) { return parts_of(function(joined(z))); });
  }
  using Binary = Complex (*)(const Complex&, const Complex&);
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Binary>>{
           {"complex_multiply", operator* }, {"complex_divide", operator/ }, {"complex_power", power}}) {
    module.def(name, [function](const Values& a, const Values& b) { return parts_of(function(joined(a), joined(b))); });
  }
  module.def("complex_abs", +[](const Values& z) { return abs(joined(z)); });

  module.def(
      "fourier_transform", +[](const Values& z, int axis, bool is_inverse) {
        return parts_of(fourier_transform(joined(z), axis, is_inverse));
      });
  module.def("real_fourier_transform", +[](Value x, int axis) { return parts_of(real_fourier_transform(x, axis)); });
  module.def(
      "inverse_real_fourier_transform", +[](const Values& z, int axis, int64_t length) {
        return inverse_real_fourier_transform(joined(z), axis, length);
      });
}

void bind_resampling(nb::module_& module) {
  using Kind = Filter::Kind;
  using Outside = Sampling::Outside;
  nb::enum_<Kind>(module, "FilterKind")
      .value("nearest", Kind::kNearest)
      .value("linear", Kind::kLinear)
      .value("cubic", Kind::kCubic);
  nb::enum_<Outside>(module, "Outside")
      .value("zeros", Outside::kZeros)
      .value("edge", Outside::kEdge)
      .value("mirrored_at_centres", Outside::kMirroredAtCentres)
      .value("mirrored_at_edges", Outside::kMirroredAtEdges);
  nb::class_<Filter>(module, "Filter")
      .def(
          "__init__",
          +[](Filter* self, Kind kind, double cubic_coefficient, double stretch, bool excludes_outside) {
            new (self) Filter{.kind = kind,
                              .cubic_coefficient = cubic_coefficient,
                              .stretch = stretch,
                              .excludes_outside = excludes_outside};
          },
          "kind"_a, "cubic_coefficient"_a = Filter{}.cubic_coefficient, "stretch"_a = 1.0,
          "excludes_outside"_a = false);
  module.def(
      "resample", +[](Value x, int axis, Value places, const Filter& filter) {
        return resample(x, axis, to_coordinates(places), filter);
      });
  module.def(
      "filter_taps", +[](Value places, const Size& extent, const Filter& filter) {
        const auto [taps, weights] = filter_taps(to_coordinates(places), extent, filter, places.dtype());
        return Values{taps, weights};
      });

  module.def("grid_coordinates", grid_coordinates);
  module.def(
      "sample",
      +[](Value x, Value image, const Values& coordinates, Kind kind, Outside outside, std::optional<int> slope_along) {
        return sample(x, image, coordinates, {.kind = kind, .outside = outside, .slope_along = slope_along});
      },
      "x"_a, "image"_a, "coordinates"_a, "kind"_a, "outside"_a, "slope_along"_a = nb::none());
  module.def(
      "add_samples",
      +[](Value total, Value values, Value image, const Values& coordinates, Kind kind, Outside outside) {
        return add_samples(total, values, image, coordinates, {.kind = kind, .outside = outside});
      });
}

// For one image and class: see op::Suppress.
Value suppress(Value boxes, Value scores, double overlap) {
  Builder& builder = boxes.builder();
  const Size& count = scores.size(0);
  return flat(
      builder.add(op::Suppress{count}, {with_rank(boxes, 3), with_rank(scores, 3), index_scalar(builder, count),
                                        builder.constant(Literal::of_reals(DType::kF32, {}, std::array{overlap}))}));
}

void bind_boxes(nb::module_& module) {
  nb::class_<RegionBins>(module, "RegionBins")
      .def(
          "__init__",
          +[](RegionBins* self, const Size& rows, const Size& columns, double scale, int64_t samples,
              bool has_half_pixels) { new (self) RegionBins{{rows, columns}, scale, samples, has_half_pixels}; });
  module.def(
      "align_regions", +[](Value x, Value boxes, Value images, const RegionBins& bins) {
        return align_regions(x, boxes, images, bins, ScalarOp::kAdd);
      });
  module.def("align_regions_gradient", align_regions_gradient);
  module.def("suppress", suppress);
}

}  // namespace

void bind_signals(nb::module_& module) {
  bind_complex(module);
  bind_resampling(module);
  bind_boxes(module);
  module.def("next_after", next_after);
}

}  // namespace pumice::python
