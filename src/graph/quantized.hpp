// Constants in the compact form that quantised models store them in.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "graph/primitives.hpp"

namespace pumice {

/// The ways to hold a number in a byte or less. Only constants are stored in them: other values use `CodeInfo::held`.
enum class Code : uint8_t {
  kU2,
  kI2,
  kU4,
  kI4,
  kU8,
  kI8,
  kF4E2M1,
  kF8E4M3FN,
  kF8E4M3FNUZ,
  kF8E5M2,
  kF8E5M2FNUZ,
  kF8E8M0,
};

struct CodeInfo {
  /// Which codes of a float are no finite number.
  enum class Specials : uint8_t { kNone, kIeee, kNanAtTheTop, kNanForMinusZero };

  std::string_view name;
  int bits;
  DType held;  ///< An element type that has all of its numbers.
  double largest;

  // Of floats.
  int fraction_bits = 0;
  int exponent_bias = 0;
  Specials specials = Specials::kNone;
};

const CodeInfo& info(Code code);
inline std::string_view format_as(Code code) { return info(code).name; }

/// The number that `bits` stand for.
float value_of(Code code, unsigned bits);

/// The bytes that `count` elements take.
int64_t packed_bytes(Code code, int64_t count);

/// A block that is as long as any axis.
inline constexpr int64_t kWholeAxis = kMaxElements;

struct QuantizedLiteral {
  /// An element is (code - zero point) * scale, with one of each for every box of `block` elements.
  struct Scaling {
    std::vector<int64_t> block;
    Literal scales;       ///< Row-major over the boxes, of which the last along an axis may be cut short.
    Literal zero_points;  ///< The same, or one for all.
  };

  Code code = Code::kU8;
  std::vector<int64_t> shape;
  Literal codes;                        ///< Bytes, row-major, with the earlier elements in the lower bits.
  std::optional<Scaling> scaling = {};  ///< Only integer codes have one.
  DType dtype = info(code).held;        ///< Of the elements.

  unsigned code_at(int64_t index) const {
    const int64_t bit = index * info(code).bits;
    return std::to_integer<unsigned>(codes.bytes()[bit / 8]) >> bit % 8 & ((1U << info(code).bits) - 1);
  }

  /// The elements, each stored in full.
  Literal expand() const;
};

}  // namespace pumice
