// The vector code, as one table of functions for each instruction set. It knows nothing of plans or threads.
// Strides count elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/target.hpp"
#include "graph/scalar_op.hpp"

namespace pumice::cpu {

/// Lines of neighbouring elements.
struct Operand {
  const void* data = nullptr;
  int64_t stride = 0;     ///< From line to line.
  bool is_splat = false;  ///< Each line is its first element, repeated.

  template <typename T>
  const T* line(int64_t index) const {
    return static_cast<const T*>(data) + index * stride;
  }
};

/// The arguments of one scalar operation over a block. The result may be written over an operand.
struct LoopCall {
  int64_t lines = 0;
  int64_t width = 0;
  std::array<Operand, 3> in;  ///< The first stands in for any that the operation does not take.
  void* out = nullptr;
  int64_t out_stride = 0;

  template <typename T>
  T* out_line(int64_t index) const {
    return static_cast<T*>(out) + index * out_stride;
  }
};
using Loop = void (*)(const LoopCall&);

/// Which way a reduction loop combines its operand, which is never a splat.
enum class Direction : uint8_t {
  kAlongLines,   ///< Gives one element for each line.
  kAcrossLines,  ///< Gives one line.
};

/// What is done to sums on their way out of the registers: clamp(sum * factor + bias + addend, low, high).
/// NaN stays NaN.
struct Finish {
  const float* factor = nullptr;  ///< One for each column, if set.
  const float* bias = nullptr;    ///< The same.
  const float* addend = nullptr;  ///< One for each row and column, if set.
  int64_t addend_stride = 0;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

/// Where a tile of results goes.
struct Output {
  float* data = nullptr;
  int64_t stride = 0;
  Finish finish;
  /// The tensor that the results end up in, if set, at once or after more work. A GEMM prefetches its lines.
  const float* home = nullptr;
  int64_t home_stride = 0;

  /// The part that starts at `row` and `column`.
  Output at(int64_t row, int64_t column) const {
    Output part = *this;
    part.data += row * stride + column;
    if (finish.factor != nullptr) part.finish.factor += column;
    if (finish.bias != nullptr) part.finish.bias += column;
    if (finish.addend != nullptr) part.finish.addend += row * finish.addend_stride + column;
    if (home != nullptr) part.home += row * home_stride + column;
    return part;
  }
};

/// The rows of a GEMM that are held in registers at once.
inline constexpr int64_t kTileRows = 6;

/// Any number of rows of A, times one panel of B. K comes in segments, which B holds one after the other.
struct PanelGemm {
  int64_t rows = 0;
  int64_t columns = 0;  ///< At most a panel's width. B and `partial` are read in whole vectors.
  int64_t segments = 1;
  int64_t k = 0;  ///< Of each segment.

  const float* a = nullptr;
  const int64_t* row_offsets = nullptr;
  int64_t segment_stride = 0;
  int64_t k_stride = 1;

  const float* b = nullptr;
  int64_t b_stride = 0;
  /// Memory that is wanted next, and is prefetched a little at a time while this GEMM runs.
  const void* upcoming = nullptr;
  int64_t upcoming_bytes = 0;

  const float* partial = nullptr;  ///< Sums to add, if set, with rows a panel's width apart. It may be the output.
  Output out;
};

using Multiply = void (*)(const PanelGemm&);

/// Narrow panels are padded along K to a multiple of this, and are read in such units.
inline constexpr int64_t kNarrowKUnit = 32;
inline constexpr int64_t kShortestBlock = 16;
/// The rows along K that share a factor, where scales are i8.
inline constexpr int64_t kSuperblock = 256;

/// A plan::BlockFormat as the kernels want it. Codes have 2, 2 + 1, 4, 4 + 1, 4 + 2 or 8 bits.
struct CodeFormat {
  int bits = 8;
  int high_bits = 0;
  int64_t block = 0;
  DType scales = DType::kF32;
  bool has_minima = false;
  /// Then 4 bits choose a code from `levels`.
  bool has_levels = false;
  std::array<uint8_t, 16> levels = {};
  float zero_point = 0;  ///< Where the blocks have none.
  int centre = 128;      ///< A power of two. All codes are less than twice this.

  /// The rows of a unit that have one scale.
  int64_t part() const { return block % kNarrowKUnit == 0 ? kNarrowKUnit : kShortestBlock; }
};

/// A panel of weights that are narrower than f32. Each of its arrays is rows of `width` elements.
///
/// f16 comes in plain rows, and a word of bf16 holds two neighbours along K, the first in its low bits. A word of codes
/// holds four neighbours in the low bits of its four bytes, the next four in the bits above those, and so on.
struct NarrowPanel {
  const uint32_t* words = nullptr;
  int64_t width = 0;  ///< Whole vectors.

  // Of codes.
  const CodeFormat* format = nullptr;
  const uint32_t* high_words = nullptr;
  const void* scales = nullptr;       ///< A row for each block, and after it perhaps one of minima.
  const uint16_t* factors = nullptr;  ///< The same for each superblock, in f16.
  const uint8_t* byte_zero_points = nullptr;
  const float* float_zero_points = nullptr;
};

struct NarrowKernels {
  /// Writes the rows from `begin` up to `end` as floats.
  void (*widen)(const NarrowPanel& panel, int64_t begin, int64_t end, float* rows);
  /// Writes the `width` sums of a vector times the panel.
  void (*multiply)(const NarrowPanel& panel, const float* vector, int64_t k, float* sums);
};

/// A unit of one row of activations, rounded to i8. It has one or two parts, as its kernel chooses.
struct RoundedUnit {
  std::array<int8_t, kNarrowKUnit> bytes;
  float scale;                         ///< NaN if any activation is not finite.
  std::array<float, 2> sums;           ///< Of each part's bytes, times the scale.
  std::array<int32_t, 2> corrections;  ///< Added to a part's products with unsigned codes, it centres the codes.
};

/// Rounded rows times one panel of codes.
struct RoundedProduct {
  int64_t rows = 0;
  int64_t k = 0;                       ///< Whole units.
  const RoundedUnit* units = nullptr;  ///< [K, rows]
  float* sums = nullptr;               ///< Written in whole vectors.
  int64_t stride = 0;
};

struct RoundedKernels {
  void (*round)(const float* row, int64_t k, int centre, RoundedUnit* units, int64_t stride);
  void (*multiply)(const NarrowPanel& panel, const RoundedProduct& product);
};

/// One position in a window: where its input is, and where its weights are.
struct Tap {
  int64_t input = 0;
  int64_t weights = 0;
};

/// Neighbouring positions of a window that keeps channels apart, with the same taps inside the input at each.
struct WindowRun {
  enum class Kind : uint8_t { kDepthwise, kSum, kMax };
  Kind kind = Kind::kDepthwise;
  int64_t positions = 0;
  int64_t channels = 0;
  const Tap* taps = nullptr;
  int64_t tap_count = 0;

  const float* input = nullptr;
  int64_t position_stride = 0;
  const float* weights = nullptr;
  Output out;
};

// Winograd's F(4,3) turns a 3 x 3 convolution of a square of 6 x 6 pixels, which has 4 x 4 results, into a GEMM
// over the channels at each of 36 points. Channels come in whole vectors.
inline constexpr int64_t kWinogradResults = 4;
inline constexpr int64_t kWinogradSide = 6;
inline constexpr int64_t kWinogradPoints = kWinogradSide * kWinogradSide;

/// The GEMM results of squares that stand side by side, and where their results go.
struct WinogradResults {
  const float* products = nullptr;  ///< [point, square, a panel's width]
  int64_t point_stride = 0;
  int64_t channels = 0;
  int64_t height = 0;  ///< Of the pixels that are wanted.
  int64_t width = 0;
  std::array<Output, kWinogradResults> lines;
};

/// The dot products of one vector with the rows of a matrix.
struct DotProducts {
  int64_t rows = 0;
  int64_t k = 0;
  const float* vector = nullptr;
  const float* matrix = nullptr;
  const int64_t* row_offsets = nullptr;
  float* out = nullptr;
  int64_t out_stride = 1;
};

/// A step of an online softmax, for a panel of queries. Every array has a query in each column, a panel's width of
/// them in a row, and is read and written in whole vectors.
struct SoftmaxStep {
  int64_t keys = 0;
  int64_t queries = 0;
  float* scores = nullptr;  ///< One row for each key. They become exp(score - maximum), once scaled, masked and biased.
  float scale = 1;
  float softcap = 0;
  Operand bias;  ///< One line for each key.
  Operand mask;  ///< Likewise, of bools. Without data it hides nothing.
  /// If set, each query sees only the keys from its first up to its end. The first row of scores is key `block_start`.
  const int32_t* first_keys = nullptr;
  const int32_t* key_ends = nullptr;
  int64_t block_start = 0;
  float fill = 0;  ///< This, `softcap` and `bias_first` are as in op::Attention.
  bool bias_first = false;

  float* maxima = nullptr;
  float* sums = nullptr;
  float* results = nullptr;  ///< Weighted by the earlier keys; rescaled, like the sums, to the new maxima.
  int64_t result_rows = 0;
};

/// out = bias + vector * matrix, for a matrix [k, columns] that streams by once.
struct VectorProduct {
  int64_t k = 0;
  int64_t columns = 0;
  const float* vector = nullptr;
  const float* matrix = nullptr;
  int64_t stride = 0;
  const float* bias = nullptr;
  float* out = nullptr;
};

/// The activations of one step of op::Recurrence, for one row. `inputs` and `sums` have `size` elements for each gate.
struct CellStep {
  enum class Kind : uint8_t {
    kElman,
    kLstm,          ///< `second` is its memory.
    kGruReset,      ///< Only sets `second` to the hidden state times the reset gate.
    kGru,           ///< The candidate's sums were made from that.
    kGruOfProduct,  ///< The reset gate scales the candidate's sums.
  };
  Kind kind = Kind::kElman;
  int64_t size = 0;
  const float* inputs = nullptr;
  const float* sums = nullptr;
  float* hidden = nullptr;
  float* second = nullptr;
  float* output = nullptr;  ///< Gets the new hidden state too.
};

struct Simd {
  int64_t lanes;        ///< The floats in a vector.
  int64_t panel_width;  ///< The columns of a GEMM that are held in registers at once.

  // These give null where there is no vector loop.
  Loop (*find_loop)(ScalarOp op, DType dtype);
  Loop (*find_reduction)(ScalarOp op, DType dtype, Direction direction);
  Loop (*find_conversion)(DType from, DType to);

  // These take elements of any type with four bytes. `rows` and `columns` are those of `in`.
  void (*copy)(int64_t rows, int64_t columns, const void* in, int64_t in_stride, void* out, int64_t out_stride);
  void (*transpose)(int64_t rows, int64_t columns, const void* in, int64_t in_stride, void* out, int64_t out_stride);

  /// Writes sums that are in memory to an output.
  void (*finish)(int64_t rows, int64_t columns, const float* sums, int64_t stride, const Output& out);
  Multiply multiply;
  // In these the elements of A and B are words, of four u8 and four i8, and the sums are i32 that take no Finish.
  Multiply multiply_bytes;
  Multiply multiply_small_bytes;  ///< Needs the products with each half of a word of B to sum within an i16.
  // The same for words of two bf16, with sums in f32. Null unless the processor has instructions for them.
  Multiply multiply_bf16;
  void (*round_to_bf16_pairs)(const float* numbers, int64_t count, float* pairs);
  /// Null where the type is better widened at load.
  const NarrowKernels* (*find_half_kernels)(DType dtype);
  const NarrowKernels* (*find_code_kernels)(const CodeFormat& format);
  /// Null where there are none, or floats are as fast. Zero points must be whole.
  const RoundedKernels* (*find_rounded_kernels)(const CodeFormat& format);
  void (*dot_products)(const DotProducts& products);
  void (*multiply_vector)(const VectorProduct& product);
  void (*advance_cell)(const CellStep& step);
  // The position of the first such element, or `count`. A NaN on either side counts as above.
  int64_t (*find_above)(const float* numbers, int64_t count, float bar);
  int64_t (*find_at_most)(const uint32_t* keys, int64_t count, uint32_t bar);
  void (*slide_window)(const WindowRun& run);
  void (*softmax_step)(const SoftmaxStep& step);

  /// From [3, 3, count] to [points, count].
  void (*winograd_filter)(int64_t count, const float* filter, float* points, int64_t point_stride);
  /// For each of a square's pixels, the sum over the channels of (value * gain)².
  void (*winograd_energies)(int64_t channels, const float* const* pixels, const float* gains, float* energies);
  /// From the channels of a square's pixels, to those of its points.
  void (*winograd_input)(int64_t channels, const float* const* pixels, float* points, int64_t point_stride);
  void (*winograd_output)(const WinogradResults& results);
};

const Simd& simd_for(InstructionSet instruction_set);

}  // namespace pumice::cpu
