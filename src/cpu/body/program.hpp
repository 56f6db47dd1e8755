// A step's body as operations on blocks, each of which is one loop over data that stays in the first-level cache.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/body/space.hpp"
#include "cpu/copy.hpp"

namespace pumice::cpu {

/// The axes of a block that a value changes along. It is computed once for the others.
struct Variation {
  bool by_line = false;
  bool by_column = false;

  Variation operator|(Variation other) const { return {by_line || other.by_line, by_column || other.by_column}; }
  bool operator==(const Variation&) const = default;
};

using ValueId = uint32_t;

struct Value {
  DType dtype = DType::kF32;
  Variation variation;
  int64_t element_bytes = 0;
  size_t buffer = 0;  ///< Where it is computed to. It may also be found in a tensor, or be computed straight into one.
};

struct Operation {
  enum class Kind : uint8_t {
    kConstant,
    kAnchored,
    kPosition,  ///< As an i32 or an i64.
    kLoad,
    kResolve,  ///< From indices to offsets, both i64, by the table.
    kLookup,   ///< A load from that much further on.
    kApply,
    kReduce,
    kBroadcast,
    kStore,
    kScatter,  ///< A store that its second operand, an i32, moves by the table.
  };

  struct Table {
    int64_t extent = 0;
    int64_t stride = 0;
    std::optional<size_t> fault_binding;
  };

  Kind kind = Kind::kApply;
  ValueId result = 0;  ///< A store's is its operand.
  std::vector<ValueId> operands;
  Loop loop = nullptr;
  /// What it reads or writes. For a kApply, where its result will be stored, so that it can be put there at once.
  std::optional<View> view;
  uint64_t constant = 0;
  Table table;
};

/// Where the step's rows are too long for a block, each reduction that others wait for takes a pass of its own.
struct Phase {
  bool is_pass = false;  ///< It runs for each block along the rows. Otherwise it runs once for them all.
  std::vector<Operation> operations;
};

class Program {
 public:
  struct Options {
    bool rows_fit_block = true;
    /// The instruction whose value the caller supplies. Those that only it uses are left out.
    std::optional<plan::InstructionId> anchored;
  };

  Program(const plan::Step& step, const Space& space, const Options& options, Specializer& specializer);

  const std::vector<Phase>& phases() const { return phases_; }
  /// The elements of a block whose values stay in the first-level cache.
  int64_t block_elements() const;
  /// Roughly, the cycles that it takes for `elements`.
  int64_t cycles(int64_t elements) const { return (elements / simd_.lanes + 8) * cost_; }

  /// Reserves memory for blocks of up to this size. It must be called before `run`.
  void reserve(int64_t lines, int64_t width, WorkspaceLayout& workspace);

  void run(const Phase& phase, const Block& block, Bindings bindings, std::byte* workspace,
           const Operand& anchored = {}) const;

 private:
  class Builder;
  class Interpreter;

  /// Holds one value of a block at a time, as a register would.
  struct BlockBuffer {
    Variation variation;
    int64_t element_bytes = 0;
    Place<std::byte> place;
  };

  void assign_buffers();

  const Simd& simd_;
  std::vector<Value> values_;
  std::vector<Phase> phases_;
  std::vector<BlockBuffer> buffers_;
  Place<Operand> whereabouts_;  // of each value
  int64_t cost_ = 0;
};

}  // namespace pumice::cpu
