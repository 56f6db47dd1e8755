// A plan: a function as fused steps over flat tensors. It is all that a back end sees of a model.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "plan/layout.hpp"

namespace pumice::plan {

using TensorId = uint32_t;

/// How a packed weight holds quantised numbers: an element is (code - zero point) * scale + minimum. QuantizedOffsets
/// lists its parts, and a back end chooses the order within each. Layouts count codes.
struct BlockFormat {
  int bits = 8;       ///< 2, 4 or 8: the low bits of each unsigned code.
  int high_bits = 0;  ///< 0, 1 or 2 more, which lie apart.
  int64_t block = 0;  ///< Codes along K that share a scale. A multiple of 16.
  int64_t blocks = 0;
  DType scales = DType::kF32;  ///< A float, or i8 in superblocks.
  bool has_minima = false;     ///< Of the same type, and each after its scale.
  /// If not 0, this many codes share an f16 factor of their scales, and then perhaps one of their minima.
  int64_t superblock = 0;
  std::span<const int8_t> levels = {};    ///< If there are any, 16, and a code stands for the one at its position.
  std::optional<DType> zero_points = {};  ///< u8 or f32.
  float zero_point = 0;                   ///< Of all blocks, where they have none of their own.
  bool may_exceed_f16 = false;            ///< An element may be finite, and yet too large for f16.
  /// Each code less its zero point is an i8, and the model lets activations be rounded to i8 too.
  bool allows_byte_products = false;

  int64_t parameters_per_block() const { return has_minima ? 2 : 1; }
};

/// What a weight is made from, and how. Weights of one origin have the same bytes, so only the first is packed.
struct Origin {
  std::weak_ptr<const void> owner;  ///< Of the source's bytes, whose address the recipe holds.
  std::string recipe;

  static Origin of(const Literal& source, std::string_view packing);
};

/// A flat run of elements in device memory.
struct Tensor {
  enum class Role : uint8_t {
    kTemporary,
    kWeight,
    kInput,   ///< Written by the host, as the symbols' values are too.
    kOutput,  ///< A result of the function.
    kState,   ///< Both read and written where it lies: a state, or a donated input that becomes an output.
    kSignal,  ///< Read or written by the host while it runs the plan: a condition, a fault or a callback's value.
  };

  Role role = Role::kTemporary;
  /// How the elements are stored. One float type may stand in for another: loads and stores convert.
  DType dtype = DType::kF32;
  Size elements;
  /// The model has it in a wider type, so stores turn a finite value that is too large into the largest there is.
  bool saturates = false;

  /// A weight's elements, in the model's own type.
  std::optional<Literal> literal = {};
  /// If set, writes the weight's bytes as the back end wants them, in place of a converted copy of the literal.
  std::function<void(std::span<std::byte>)> pack = {};
  /// Stands in for the literal of a quantised weight, until the back end has packed its weights.
  std::shared_ptr<const QuantizedLiteral> quantized = {};
  /// Of a u8 weight that matmuls and convolutions decode.
  std::optional<BlockFormat> block_format = {};
  std::optional<Origin> origin = {};  ///< Of what `pack` writes.
};

struct Access {
  TensorId tensor = 0;
  Layout layout;
  bool operator==(const Access&) const = default;
};

/// An index into a step's body.
using InstructionId = uint32_t;

// The instructions of a body. Each gives one value at each point of the step's space, [rows, columns], and every
// layout in a body has those two axes.
namespace body {

struct Immediate {
  Scalar value;
  bool operator==(const Immediate&) const = default;
};

/// The offset that the layout computes, as a number. This is how iotas and symbolic sizes become data.
struct Position {
  Layout layout;
  bool operator==(const Position&) const = default;
};

struct Load {
  Access from;
  bool operator==(const Load&) const = default;
};

/// Loads from `index * stride` elements further on than `from` says, with the index clamped to [0, extent).
struct Lookup {
  Access from;
  InstructionId index = 0;  ///< An i32 or i64.
  Size extent;
  Size stride;
  /// If set, a negative index counts from the end, and one that is still out of range stores 1 in this i32 tensor.
  std::optional<TensorId> fault;
  bool operator==(const Lookup&) const = default;
};

/// The result of the step's anchor.
struct Anchored {
  bool operator==(const Anchored&) const = default;
};

struct Apply {
  ScalarOp op = ScalarOp::kAdd;
  std::vector<InstructionId> operands;
  bool operator==(const Apply&) const = default;
};

/// Combines the operand over all columns of the row. No columns give the identity.
struct Reduce {
  ScalarOp op = ScalarOp::kAdd;
  InstructionId operand = 0;
  bool operator==(const Reduce&) const = default;
};

}  // namespace body

struct Instruction {
  std::variant<body::Immediate, body::Position, body::Load, body::Lookup, body::Anchored, body::Apply, body::Reduce>
      kind;
  /// The type that the model gives the value. It is computed in `arithmetic_type(dtype)`.
  DType dtype = DType::kF32;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&kind);
  }
  std::vector<InstructionId> operands() const;
  bool operator==(const Instruction&) const = default;
};

struct Store {
  /// Moves the store on by `value * stride` elements, by the rules of op::Scatter.
  struct Index {
    InstructionId value = 0;  ///< An i32.
    Size extent;
    Size stride;
    TensorId fault = 0;
  };

  InstructionId value = 0;
  Access to;
  /// The value is the same across the row and is stored once for it, at column 0, even if there are no columns.
  bool once_per_row = false;
  std::optional<Index> index = {};
};

/// A gather that an anchor does for itself, so that it reads only what is chosen, and where that lies. Each element of
/// the operand is `index * stride` further on than its layout says, with the index clamped to [0, extent). There are
/// two uses:
///
///   A matmul's right operand, with an index for each matrix of the batch: the chosen experts
///   The keys or values of attention with one query, with an index for each run of keys: the pages of a cache. The
///   operand's axis of keys then has up to two digits, for the page with a stride of 0, and for the key within it
struct OperandLookup {
  size_t operand = 0;
  Access indices;  ///< i32, with the operand's shape.
  Size extent;
  Size stride;
};

/// The heavy operation that a step is built around. Its result, with all axes but the last merged, is the step's
/// space, and the body is its epilogue. Its operands are floats, or u8 and i8, and their layouts are:
///
///   MatMul           a [batch, m, k], b [batch, k, n]
///   Attention        q [batch, queries, d], k [batch, keys, d], v [batch, keys, e], and AttentionExtras. Query
///                    heads that share keys and values are a digit of stride 0 in the batch axis of those
///   AttentionMatMul  AttentionMatMulOperands, each with one batch axis
///   Convolution      x [n, spatial..., c], filter [window..., c / groups, o]
///   Pool             x [n, spatial..., c]
///
/// Every axis is strided but `batch`, and those of weights that a back end has packed. Any stride may be 0 or negative.
/// A u8 operand lies in whole words along its last axis. Packing may add operands that it derives from a weight.
struct Anchor {
  std::variant<op::MatMul, op::Convolution, op::Pool, op::Attention, op::AttentionMatMul> op;
  std::vector<Access> operands;
  std::vector<OperandLookup> lookups = {};

  /// That of this operand, or null.
  const OperandLookup* lookup_of(size_t operand) const;
  AttentionExtras<Access> attention_extras() const {
    return AttentionExtras<Access>::of(std::get<op::Attention>(op), operands);
  }
};

/// A primitive that has kernels of its own, and fuses with nothing.
///
///   Scan, Sort  All layouts are [rows, columns], but that a sort's keys have their words as a third axis, and that its
///               result may have fewer columns
///   Concat      Neighbouring parts of a wide concatenation: the result's columns are those of each operand in turn
///   The rest    Each tensor is dense, and its layout has the axes that the primitive gives it
struct Standalone {
  static constexpr int64_t kScanBlock = 32;

  std::variant<op::Scan, op::Sort, op::Concat, op::Suppress, op::Forest, op::Recurrence> op;
  std::vector<Access> operands;
  Access result;
  /// Working space of the result's type. A scan has `scan_spare` for a row. A sort has an element for each key, or two
  /// if it has a limit, and suppression one for each score.
  std::optional<TensorId> spare = {};

  /// Enough for the totals of blocks, the totals of blocks of those, and so on.
  static Size scan_spare(const Size& columns) { return floor_div(columns, kScanBlock - 1) + 8; }
};

/// One kernel's worth of work: an anchor and its epilogue, a row step (whose body has reductions), a map, or a
/// standalone primitive. It never reads a tensor that it writes, except that a map may replace the very elements that
/// it loads.
struct Step {
  std::string name;  ///< Of the source node that it starts with.
  Size rows;
  Size columns;
  std::optional<Anchor> anchor;
  std::vector<Instruction> body;  ///< Operands come before their users, and everything is used.
  std::vector<Store> stores;
  std::optional<Standalone> standalone = {};  ///< With no body and no stores.
  /// Earlier steps that a back end has merged into this one's kernel, where what they store never reaches memory.
  std::vector<Step> inlined = {};
  /// A bool without which the step does nothing, so that a loop's turns can be queued before anyone knows of their
  /// need. A back end whose device is serial may ignore it.
  std::optional<TensorId> predicate = {};

  bool has_reductions() const;
  /// For each instruction, whether it is the same in all columns of a row.
  std::vector<bool> row_uniform() const;
  /// Each without repeats, in order of first use. Faults count as written.
  std::vector<TensorId> reads() const;
  std::vector<TensorId> writes() const;
};

/// Steps that run with no help from the host, each after those whose results it reads.
using Segment = std::vector<Step>;

/// What the host does: run a segment, choose a block, repeat one, or call a function. Conditions are bool signals.
struct Stage {
  struct Run {
    size_t segment = 0;
  };
  struct Branch {
    TensorId condition = 0;
    std::vector<Stage> if_true;
    std::vector<Stage> if_false;
  };
  struct Loop {
    TensorId condition = 0;
    std::vector<Stage> body;
    std::optional<Size> count = {};  ///< Of its iterations, if sizes decide that. The condition is then never read.
  };
  /// Its operands and results are dense signals.
  struct Callback {
    std::shared_ptr<const HostFunction> function;
    std::vector<std::pair<TensorId, TensorType>> operands;
    std::vector<TensorId> results;
  };
  std::variant<Run, Branch, Loop, Callback> kind;
};

/// A parameter and a result that share one tensor. Both are dense there, unless the state is a cache.
struct State {
  /// A state with spare capacity along one axis, so that a call can append entries and drop the oldest with no copy of
  /// the rest. Two symbols give the capacity, and the offset of the first entry.
  struct Cache {
    static constexpr int64_t kCapacityUnit = 8;  ///< So that kernels know strides to be aligned.

    int axis = 0;
    int capacity_symbol = 0;
    std::optional<int> offset_symbol;  ///< None if nothing is ever dropped.
    Size end;                          ///< The call writes up to here, counted from the offset.
    Size dropped;                      ///< How far it then moves the offset.

    Size capacity() const { return Size::symbol(capacity_symbol) * kCapacityUnit; }
    Size offset() const { return offset_symbol ? Size::symbol(*offset_symbol) - 1 : 0; }
  };

  enum class Update : uint8_t {
    kInPlace,    ///< The old value stays where it is, with anything that is new after it.
    kScatter,    ///< The same, but elements are then replaced by index, which a failed call cannot take back.
    kFill,       ///< There is no old value to keep.
    kOverwrite,  ///< A call that fails may leave neither the old value nor the new.
  };

  TensorId tensor = 0;
  size_t parameter = 0;
  TensorType before;
  TensorType after;
  std::optional<Cache> cache;
  Update update = Update::kInPlace;

  bool overwrites() const { return update == Update::kScatter || update == Update::kOverwrite; }
};

struct Plan {
  /// The tensor that holds each symbol's value, as an i64.
  static constexpr TensorId kSymbols = 0;

  /// A parameter or result. Its tensor is dense and has its type.
  struct Port {
    TensorId tensor = 0;
    TensorType type;
  };
  /// A signal that a step raises, and what to tell the user then.
  struct Fault {
    TensorId tensor = 0;
    std::string message;
  };

  std::vector<Tensor> tensors;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<State> states;     ///< Their parameters and results are not among the ports.
  std::optional<TensorId> seed;  ///< An input after all others, for op::Seed.
  std::vector<Fault> faults;
  std::vector<Segment> segments;
  std::vector<Stage> stages;
  bool may_round_activations = true;  ///< Where a weight's format allows it.

  TensorId add(Tensor tensor);
  Access add_dense(const TensorType& type, Tensor::Role role = Tensor::Role::kTemporary);
  /// Gives the fault's signal.
  TensorId add_fault(std::string message);
};

std::string to_string(const Plan& plan);

}  // namespace pumice::plan
