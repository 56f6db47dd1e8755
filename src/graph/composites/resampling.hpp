// Reading a tensor between its elements: resizing, and sampling at given points. Element `i` lies at coordinate `i`.
#pragma once

#include <optional>
#include <vector>

#include "graph/operators.hpp"

namespace pumice {

/// A vector of coordinates, each `whole + remainder / unit` with a remainder from 0 up to the unit. Kept apart, the
/// parts decide ties exactly on every device.
struct Coordinates {
  Value whole;  ///< i32
  Value remainder;
  Value unit;
};

/// (i * slope + offset) / divisor, for each i below `count`. The divisor is positive.
Coordinates evenly_spaced(Builder& builder, const Size& count, const Size& slope, const Size& offset,
                          const Size& divisor);
Coordinates to_coordinates(Value reals);

enum class Rounding : uint8_t { kDown, kUp, kHalfDown, kHalfUp };

struct Filter {
  enum class Kind : uint8_t { kNearest, kLinear, kCubic };
  Kind kind = Kind::kLinear;
  double cubic_coefficient = -0.75;
  Rounding rounding = Rounding::kHalfDown;  ///< For kNearest.
  double stretch = 1;                       ///< Widens the filter, which prevents aliasing when shrinking.
  bool excludes_outside = false;            ///< Taps beyond the ends get no weight, rather than the end's element.
};

/// The elements that a filter reads for each coordinate, and their weights. Both are [coordinates, taps].
struct Taps {
  Value places;  ///< i32. One that is out of range stands for the nearest end.
  Value weights;
};
/// For a linear or cubic filter along an axis of `extent`. The weights are of `dtype`.
Taps filter_taps(const Coordinates& coordinates, const Size& extent, const Filter& filter, DType dtype);

/// Replaces `axis` by the values at `coordinates`. Only kNearest takes integers.
Value resample(Value x, int axis, const Coordinates& coordinates, const Filter& filter);

struct Sampling {
  enum class Outside : uint8_t {
    kZeros,
    kEdge,
    kMirroredAtCentres,  ///< About the first and last elements.
    kMirroredAtEdges,    ///< About -0.5 and size - 0.5.
  };
  Filter::Kind kind = Filter::Kind::kLinear;  ///< kNearest rounds ties to even.
  Outside outside = Outside::kZeros;
  ScalarOp combine = ScalarOp::kAdd;    ///< What is done with the weighted taps.
  std::optional<int> slope_along = {};  ///< Gives the derivative by the coordinate of this spatial axis instead.
};

/// Reads x [n, c, spatial...] at some points, and gives [points..., c]. Each point has an i32 index into n, and a float
/// coordinate for each spatial axis. These tensors broadcast together.
Value sample(Value x, Value image, const std::vector<Value>& coordinates, const Sampling& sampling);
/// The transpose of `sample`: adds values [points..., c] to the elements that their points would read. Both are
/// widened, and `total` has its channels last, so that a loop can carry it and add to it in place.
Value add_samples(Value total, Value values, Value image, const std::vector<Value>& coordinates,
                  const Sampling& sampling);

/// The coordinates for x [n, c, spatial...] of a grid [n, points..., axes], which runs from -1 to 1 and has the
/// innermost axis first. Those bounds are the outer elements' centres if it `aligns_corners`, and else their edges.
std::vector<Value> grid_coordinates(Value x, Value grid, bool aligns_corners);

}  // namespace pumice
