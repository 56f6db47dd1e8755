// The primitives: every kind of node, with its attributes. All other operators are compositions of these.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/literal.hpp"
#include "graph/scalar_op.hpp"
#include "graph/size.hpp"

namespace pumice {

inline constexpr int kMaxRank = 16;

using Axes = std::vector<int>;

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const TensorType&) const = default;
};

/// "f32[1,8,s0]"
std::string format_as(const TensorType& type);

/// How a sliding window moves along one spatial axis.
struct WindowAxis {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Size pad_before;
  Size pad_after;

  int64_t span() const { return (size - 1) * dilation + 1; }
  /// How many times the window fits into an axis of `extent` and its padding.
  Size positions(const Size& extent) const { return floor_div(extent + pad_before + pad_after - span(), stride) + 1; }
  bool operator==(const WindowAxis&) const = default;
};

/// One to three axes, outermost first.
using Window = std::vector<WindowAxis>;

/// Kernels multiply bytes a word at a time.
inline constexpr int64_t kBytesPerWord = 4;

struct HostFunction;
struct QuantizedLiteral;

namespace op {

struct Parameter {
  static constexpr std::string_view kName = "parameter";
  int index = 0;
  TensorType type;
  bool operator==(const Parameter&) const = default;
};

struct Constant {
  static constexpr std::string_view kName = "constant";
  Literal value;
  bool operator==(const Constant&) const = default;
};

/// The elements that a quantised constant stands for. Matmuls decode it as they read it, so it stays packed.
struct Dequantize {
  static constexpr std::string_view kName = "dequantize";
  std::shared_ptr<const QuantizedLiteral> value;
  bool operator==(const Dequantize&) const = default;
};

/// A small integer tensor whose elements are sizes, some of them symbolic. Shape arithmetic folds into these.
struct Sizes {
  static constexpr std::string_view kName = "sizes";
  TensorType type;
  std::vector<Size> values;
  bool operator==(const Sizes&) const = default;
};

/// A size that data decides. The host waits for the operand, an integer tensor of a fixed shape, and gives its elements
/// to the symbols from `first_symbol` on, which may be 0. The result is the operand. No region holds one, and no back
/// end sees one: `passes::cut_at_reads` ends a subgraph there.
struct ReadSizes {
  static constexpr std::string_view kName = "read_sizes";
  int first_symbol = 0;
  /// Only in a graph that is made to be stored: the elements are any integers, such as the bounds of a slice.
  bool may_be_negative = false;
  bool operator==(const ReadSizes&) const = default;
};

/// 0, 1, 2, ... as a vector of i32.
struct Iota {
  static constexpr std::string_view kName = "iota";
  Size count;
  bool operator==(const Iota&) const = default;
};

/// Four u32 that are new in each run: two that no one can foresee, and two that count the model's runs.
struct Seed {
  static constexpr std::string_view kName = "seed";
  bool operator==(const Seed&) const = default;
};

/// Operands are scalars or have the result's rank. Their axes of size 1 broadcast.
struct Elementwise {
  static constexpr std::string_view kName = "elementwise";
  ScalarOp op = ScalarOp::kAdd;
  DType dtype = DType::kF32;  ///< Of the result.
  bool operator==(const Elementwise&) const = default;
};

/// The same elements in the same order. Where the counts are not provably equal, a guard makes them so.
struct Reshape {
  static constexpr std::string_view kName = "reshape";
  Shape shape;
  bool operator==(const Reshape&) const = default;
};

/// Axis `i` of the result is axis `permutation[i]` of the operand.
struct Transpose {
  static constexpr std::string_view kName = "transpose";
  Axes permutation;
  bool operator==(const Transpose&) const = default;
};

/// Repeats along axes of size 1. The rank stays.
struct Broadcast {
  static constexpr std::string_view kName = "broadcast";
  Shape shape;
  bool operator==(const Broadcast&) const = default;
};

/// Gives `axis` the size `size`: a broadcast if the axis has size 1, and no change if it has that size already. Only a
/// graph that is made to be stored leaves this open. It is settled when that graph is built again for a call.
struct Stretch {
  static constexpr std::string_view kName = "stretch";
  int axis = 0;
  Size size;
  bool operator==(const Stretch&) const = default;
};

/// Along each axis, element `i` of the result is element `start + i * step` of the operand, which must exist.
struct Slice {
  static constexpr std::string_view kName = "slice";
  struct Range {
    Size start;
    Size count;
    int64_t step = 1;
    bool operator==(const Range&) const = default;
  };
  std::vector<Range> ranges;
  bool operator==(const Slice&) const = default;
};

/// (x, scalar): surrounds x with the scalar.
struct Pad {
  static constexpr std::string_view kName = "pad";
  std::vector<Size> before;
  std::vector<Size> after;
  bool operator==(const Pad&) const = default;
};

struct Concat {
  static constexpr std::string_view kName = "concat";
  int axis = 0;
  bool operator==(const Concat&) const = default;
};

/// (data, i32 or i64 indices): `axis` of the data is replaced by the axes of the indices.
struct Gather {
  static constexpr std::string_view kName = "gather";
  enum class Bounds : uint8_t {
    kChecked,  ///< A negative index counts from the end. One that is still out of range fails the run.
    kClamped,  ///< An index out of range reads the nearest end.
  };
  int axis = 0;
  Bounds bounds = Bounds::kChecked;
  bool operator==(const Gather&) const = default;
};

/// (data, i32 indices, updates): the data, with each update written at its own position, but at its index along
/// `axis`. The updates have the data's sizes on the other axes, and the indices' axes of size 1 broadcast to theirs.
/// A negative index counts from the end, and one that is still out of range fails the run. An element that is written
/// twice is left undefined.
struct Scatter {
  static constexpr std::string_view kName = "scatter";
  static constexpr int32_t kNowhere = INT32_MIN;  ///< An index that writes nothing, and is no fault.
  int axis = 0;
  bool operator==(const Scatter&) const = default;
};

/// (x of 32 or 64 bits, perhaps i32 groups of its shape): combines each element with all before it along `axis`, or
/// with those of its group. The elements of a group are neighbours.
struct Scan {
  static constexpr std::string_view kName = "scan";
  ScalarOp op = ScalarOp::kAdd;  ///< kAdd, kMul, kMin or kMax.
  int axis = 0;
  bool operator==(const Scan&) const = default;
};

/// u32 keys [batch..., n, words] -> i32 [batch..., n]: the positions of the keys from the least to the greatest. Keys
/// compare word by word, and equal ones keep their order. Keys of one f32 are scores, and go from the greatest to the
/// least instead, with NaN first and the two zeros equal.
struct Sort {
  static constexpr std::string_view kName = "sort";
  std::optional<Size> limit = {};  ///< The result has only the first so many, at most n. The rest are never ordered.
  bool operator==(const Sort&) const = default;
};

/// Greedy non-maximum suppression, for each image and class: takes the box with the highest score, drops those that it
/// overlaps, and starts again. Among equal scores the first wins, and a NaN is the highest.
///
///   boxes    f32 [images, n, 4]: the least corner, and then the greatest
///   scores   f32 [images, classes, n]
///   most     i32 scalar: how many to take
///   overlap  f32 scalar: a box is dropped if the area that it shares, over that of the union, is above this
///   least    f32 scalar, if given: only scores above it take part
///
/// The result, i32 [images, classes, limit], has the positions in the order that they were taken, and then -1.
struct Suppress {
  static constexpr std::string_view kName = "suppress";
  Size limit;
  bool operator==(const Suppress&) const = default;
};

/// Sends each row of keys down decision trees, and combines the leaves that it reaches in each group of trees.
///
///   keys    u32 or u64 [rows, features]
///   nodes   of that type [n, kNodeWords]: feature, low, span, child
///   roots   i32 [groups, trees]
///   leaves  f32 or f64 [m, width]
///
/// A step goes from a node to `child` if keys[feature] - low <= span, and else to `child + 1`. The difference wraps, so
/// this one test serves for every comparison. A leaf is a node that every key leads back to, and its `low` is its row
/// of `leaves`. An index out of range reads the last entry. The result is [rows, groups, width].
struct Forest {
  static constexpr std::string_view kName = "forest";
  static constexpr int64_t kNodeWords = 4;
  ScalarOp op = ScalarOp::kAdd;  ///< kAdd, kMul, kMin or kMax.
  int64_t depth = 0;             ///< The most steps from a root to a leaf.
  bool operator==(const Forest&) const = default;
};

/// A recurrent layer with the usual activations, in f32. It is for layers so small that their steps take less time than
/// starting kernels for them would. `recurrence_as_loop` in composites/recurrent.hpp spells it out.
///
///   inputs   [steps, batch, gates * hidden], already multiplied by their weights
///   weights  [hidden, gates * hidden], of the hidden state
///   bias     [gates * hidden], which goes with those
///   initial  [states, batch, hidden]: the hidden state, and then an LSTM's memory
///   is_live  bool [steps, batch], if given. Where it is false, the states stay and the output is zero
///
/// The result, [steps + states, batch, hidden], has the output of each step, and then the last states.
struct Recurrence {
  static constexpr std::string_view kName = "recurrence";
  static constexpr int kElman = 1;
  static constexpr int kGru = 3;   ///< Update, reset, candidate.
  static constexpr int kLstm = 4;  ///< Input, output, forget, candidate.

  int gates = kElman;
  bool resets_product =
      false;  ///< A GRU's reset gate scales the product with the weights, and not the state before it.

  int64_t states() const { return gates == kLstm ? 2 : 1; }
  bool operator==(const Recurrence&) const = default;
};

/// Combines along `axes`, which ascend, and which the result keeps with size 1.
struct Reduce {
  static constexpr std::string_view kName = "reduce";
  ScalarOp op = ScalarOp::kAdd;  ///< kAdd, kMul, kMin or kMax.
  Axes axes;
  bool operator==(const Reduce&) const = default;
};

// The remaining arithmetic takes f16, bf16 or f32, and sums in f32. MatMul and Convolution also take u8 and i8, in that
// order, and give exact sums as i32. Then k, or c / groups, must be a multiple of kBytesPerWord.

/// ([batch..., m, k], [batch..., k, n]) -> [batch..., m, n]. An f32 may be multiplied by an f16 or a bf16, and gives
/// f32.
struct MatMul {
  static constexpr std::string_view kName = "matmul";
  bool operator==(const MatMul&) const = default;
};

/// ([n, spatial..., c], [window..., c / groups, o]) -> [n, positions..., o], with zeros as padding.
struct Convolution {
  static constexpr std::string_view kName = "convolution";
  Window window;
  int64_t groups = 1;
  bool operator==(const Convolution&) const = default;
};

/// [n, spatial..., c] -> [n, positions..., c]. Padding takes no part.
struct Pool {
  static constexpr std::string_view kName = "pool";
  ScalarOp op = ScalarOp::kMax;  ///< kAdd or kMax.
  Window window;
  bool operator==(const Pool&) const = default;
};

/// softmax(scores) v, for q [batch..., queries, d], k [batch..., keys, d] and v [batch..., keys, e], where
///
///   scores = select(is_seen, cap(scale * q k^T), fill) + bias
///
/// The head sizes d and e are constants. The last batch axis counts heads. Keys and values may have fewer than the
/// queries, and neighbouring query heads then share one. AttentionExtras lists the operands that may follow.
///
/// Query i stands at position p = i + offset + offsets among the keys. It sees key j if the mask is true there,
/// p - keys_before <= j <= p + keys_after, and j < lengths. With no keys at all, the result is zeros.
struct Attention {
  static constexpr std::string_view kName = "attention";
  static constexpr int64_t kUnbounded = kMaxElements;

  float scale = 1;
  bool zero_nan_rows = false;  ///< A row whose softmax is NaN, as a fully masked one's is, gives zeros instead.
  float fill = -std::numeric_limits<float>::infinity();
  bool bias_first = false;  ///< The bias is added before the selection, so that a hidden key's score is just `fill`.
  float softcap = 0;        ///< If positive, cap(x) is softcap * tanh(x / softcap), and else x.
  Size offset = 0;
  int64_t keys_before = kUnbounded;
  int64_t keys_after = kUnbounded;  ///< 0 makes it causal.
  bool has_mask = false;
  bool has_sinks = false;
  bool has_offsets = false;
  bool has_lengths = false;
  /// The result is f32, and ignores the values. Its even columns hold a finite number m near the row's greatest score,
  /// and its odd ones the sum of exp(score - m).
  bool gives_statistics = false;

  bool has_window() const { return keys_before != kUnbounded || keys_after != kUnbounded; }
  /// Whether positions alone hide some keys.
  bool has_bounds() const { return has_window() || has_lengths; }
  bool operator==(const Attention&) const = default;
};

/// A matmul by attention's weights, or by the gradient of its scores, which are computed again from their statistics
/// and never stored. For a [batch..., m, d], b [batch..., n, d] and `right` [batch..., n, e] it gives, in f32,
///
///   weights right,  where  p       = exp(scale * a b^T + bias - maxima) * factors
///                          weights = p * is_kept,  or for a gradient  p * (is_kept * c d^T - deltas)
///
/// The rows may be the queries or the keys. Row i has a weight of 0 outside the columns from i - columns_before to
/// i + columns_after. graph/attention_matmul.hpp lists the operands, and says which weights are kept.
struct AttentionMatMul {
  static constexpr std::string_view kName = "attention_matmul";

  float scale = 1;
  float dropout = 0;  ///< The probability that a weight is not kept.
  int64_t columns_before = Attention::kUnbounded;
  int64_t columns_after = Attention::kUnbounded;
  bool is_gradient = false;
  bool has_bias = false;
  bool operator==(const AttentionMatMul&) const = default;
};

/// The host waits for the operands, and gives them to a function of its own, which makes the results. Like any node it
/// runs only if a result is used, and after its operands. So a front end keeps side effects alive, and in order, by
/// passing a value from each to the next.
struct Callback {
  static constexpr std::string_view kName = "callback";
  std::shared_ptr<const HostFunction> function;
  bool operator==(const Callback&) const = default;
};

// Regions see nothing outside themselves: what they use is passed to them as operands.

/// (bool scalar, arguments...): the results of the first region if it is true, and else of the second.
struct If {
  static constexpr std::string_view kName = "if";
  bool operator==(const If&) const = default;
};

/// (carried..., invariant...) -> carried. The region maps all the operands to the next carried values, and runs for
/// as long as the first of those, a bool scalar, is true.
struct While {
  static constexpr std::string_view kName = "while";
  bool operator==(const While&) const = default;
};

}  // namespace op

using Primitive = std::variant<op::Parameter, op::Constant, op::Dequantize, op::Sizes, op::ReadSizes, op::Iota,
                               op::Seed, op::Elementwise, op::Reshape, op::Transpose, op::Broadcast, op::Stretch,
                               op::Slice, op::Pad, op::Concat, op::Gather, op::Scatter, op::Scan, op::Sort,
                               op::Suppress, op::Forest, op::Recurrence, op::Reduce, op::MatMul, op::Convolution,
                               op::Pool, op::Attention, op::AttentionMatMul, op::If, op::While, op::Callback>;

/// Attention's operands after the queries, keys and values, in their order. `T` is whatever stands for an operand.
template <typename T>
struct AttentionExtras {
  std::optional<T> bias = {};     ///< Floats [batch..., queries, keys].
  std::optional<T> mask = {};     ///< bool [batch..., queries, keys].
  std::optional<T> sinks = {};    ///< f32 [batch..., 1, 1]: one more score in each row, whose key has no value.
  std::optional<T> offsets = {};  ///< i32 [batch..., 1, 1].
  std::optional<T> lengths = {};  ///< i32 [batch..., 1, 1].

  /// The node's flags name the last operands. A fourth one that they leave over is the bias.
  static AttentionExtras of(const op::Attention& attention, std::span<const T> operands) {
    AttentionExtras extras;
    size_t count = operands.size();
    if (attention.has_lengths) extras.lengths = operands[--count];
    if (attention.has_offsets) extras.offsets = operands[--count];
    if (attention.has_sinks) extras.sinks = operands[--count];
    if (attention.has_mask) extras.mask = operands[--count];
    if (count > 3) extras.bias = operands[3];
    return extras;
  }

  /// The reverse: appends these to the first three operands, and sets the flags.
  void append_to(op::Attention& attention, std::vector<T>& operands) const {
    for (const std::optional<T>& extra : {bias, mask, sinks, offsets, lengths}) {
      if (extra) operands.push_back(*extra);
    }
    attention.has_mask = mask.has_value();
    attention.has_sinks = sinks.has_value();
    attention.has_offsets = offsets.has_value();
    attention.has_lengths = lengths.has_value();
  }
};

/// The primitive's name, or for an elementwise one that of its scalar operation.
std::string_view name_of(const Primitive& primitive);

/// Whether the primitive only rearranges its operand: reshape, transpose, broadcast or slice.
bool is_view(const Primitive& primitive);

/// The permutation that undoes `permutation`.
Axes inverse(const Axes& permutation);

/// `items` in the order that a transpose by `permutation` puts them.
template <typename T>
std::vector<T> permuted(const std::vector<T>& items, const Axes& permutation) {
  std::vector<T> result;
  result.reserve(permutation.size());
  for (const int axis : permutation) result.push_back(items[axis]);
  return result;
}

/// first, first + 1, ..., end - 1
Axes axis_range(int first, int end);

}  // namespace pumice
