// Constants in the compact form that quantised models store them in.
#pragma once

#include <optional>
#include <vector>

#include "base/small_types.hpp"
#include "graph/block_types.hpp"
#include "graph/primitives.hpp"

namespace pumice {

/// The bytes that `count` elements of a small type take once they are packed.
int64_t packed_bytes(DType code, int64_t count);

/// A block that is as long as any axis.
inline constexpr int64_t kWholeAxis = kMaxElements;

struct QuantizedLiteral {
  /// An element is (code - zero point) * scale, with one of each for every box of `block` elements.
  struct Scaling {
    std::vector<int64_t> block;
    Literal scales;       ///< Row-major over the boxes, of which the last along an axis may be cut short.
    Literal zero_points;  ///< The same, or one for all.
    /// The model lets a matmul round the activations that it multiplies by these weights to 8 bits, block by block.
    bool allows_byte_activations = false;
  };

  DType code = DType::kU8;  ///< A small type, u8 or i8.
  std::vector<int64_t> shape;
  Literal codes;                        ///< Bytes, row-major, with the earlier elements in the lower bits.
  std::optional<Scaling> scaling = {};  ///< Only integer codes have one.
  DType dtype = code;                   ///< Of the elements. With a scaling, a float of at most 32 bits.
  /// If set, `codes` has blocks of this type along the last axis, which bring their own scales. The elements are then
  /// floats, and a matmul may round the activations that it multiplies by them.
  const BlockType* block_type = nullptr;

  bool has_scales() const { return scaling || block_type != nullptr; }

  /// The elements, each stored in full.
  Literal expand() const;
};

}  // namespace pumice
