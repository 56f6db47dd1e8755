// Spells cooperative matrices out in plain arithmetic, so that a device can run kernels made for another's shape.
//
// The lanes of a subgroup take the elements of a sum in turn. A lane's left and right fragments are the whole rows and
// columns that its own elements need, so no lane reads another's registers.
#include <algorithm>
#include <map>

#include "base/check.hpp"
#include "gpu/lowering/lowering.hpp"
#include "gpu/lowering/rewrite.hpp"

namespace pumice::gpu {
namespace {

class FragmentEmulator {
 public:
  FragmentEmulator(const KernelIr& source, const FragmentShape& shape, int lanes, DType dtype)
      : source_(source), k_(source.threads, source.arrays), shape_(shape), lanes_(lanes), dtype_(dtype) {}

  KernelIr run() && {
    rewrite(source_, k_, [&](const Instruction& instruction, std::span<const Expr> operands) -> std::optional<Expr> {
      const auto makes_fragment = [&](ValueId id) { return is_fragment(source_.instructions[id].type); };
      if (!is_fragment(instruction.type) && std::ranges::none_of(instruction.operands, makes_fragment))
        return std::nullopt;
      emulate(static_cast<ValueId>(&instruction - source_.instructions.data()), operands);
      return 0;
    });
    return k_.ir();
  }

 private:
  int own_elements() const { return shape_.m * shape_.n / lanes_; }
  int own_columns() const { return std::max(1, shape_.n / lanes_); }
  int own_rows() const { return own_elements() / own_columns(); }
  Expr row_of(int element) { return (k_.thread() % lanes_ + element * lanes_) / shape_.n; }
  Expr column_of(int element) { return (k_.thread() % lanes_ + element * lanes_) % shape_.n; }

  void emulate(ValueId id, std::span<const Expr> operands) {
    const Instruction& instruction = source_.instructions[id];
    const auto operand = [&](size_t index) -> const Exprs& { return values_.at(instruction.operands[index]); };
    const Memory array(k_, static_cast<uint32_t>(instruction.immediate));
    Exprs& result = values_[id];
    switch (instruction.op) {
      case Op::kConstant:
        result.assign(instruction.type == Type::kSumFragment ? own_elements() : own_rows() * shape_.k,
                      k_.constant(number_, instruction.immediate));
        break;
      case Op::kSub:
        std::ranges::transform(operand(0), operand(1), std::back_inserter(result), std::minus());
        break;
      case Op::kVariable:
        while (std::ssize(variables_[id]) < own_elements()) variables_[id].push_back(k_.var(number_));
        break;
      case Op::kRead:
        for (const Var& element : variables_.at(instruction.operands[0])) result.push_back(element);
        break;
      case Op::kWrite:
        for (int i = 0; i < own_elements(); ++i) variables_.at(instruction.operands[0])[i] = operand(1)[i];
        break;
      case Op::kLoadFragment:
        result = load(instruction, array, operands[0], operands[1]);
        break;
      case Op::kMultiplyFragments:
        result = multiply(operand(0), operand(1), operand(2));
        break;
      case Op::kStoreFragment:
        store(array, operands[0], operands[1], operand(2));
        break;
      default:
        fail<UnsupportedError>("a kernel needs the device's own layout of fragments");
    }
  }

  // This lane's rows or columns, one after the other. Arrays of fragments are in chunks of four words.
  Exprs load(const Instruction& instruction, Memory array, Expr start, Expr pitch) {
    const bool is_left = instruction.type == Type::kLeftFragment;
    const bool lies_along_k = is_left == (source_.instructions[instruction.operands[2]].immediate == 0);
    const int per_word = 4 / static_cast<int>(size_of(dtype_)), per_chunk = 4 * per_word;
    Exprs elements;
    for (int line = 0; line < (is_left ? own_rows() : own_columns()); ++line) {
      const Expr outer = is_left ? row_of(line * own_columns()) : column_of(line);
      for (int first = 0; first < shape_.k; first += lies_along_k ? per_chunk : 1) {
        if (lies_along_k) {
          const Expr chunk = array[start + outer * pitch + first / per_chunk];
          for (int i = 0; i < per_chunk; ++i) elements.push_back(field_of(extract(chunk, i / per_word), i % per_word));
        } else {
          const Expr word = pick(array[start + first * pitch + outer / per_chunk], outer % per_chunk / per_word);
          elements.push_back(field_of(word, outer % per_word));
        }
      }
    }
    return elements;
  }

  static Expr pick(Expr chunk, Expr index) {
    Expr word = extract(chunk, 0);
    for (int i = 1; i < 4; ++i) word = select(index == i, extract(chunk, i), word);
    return word;
  }

  Expr field_of(Expr word, Expr index) const {
    if (dtype_ != DType::kI8) return unpack_half(word >> index * 16, 0);
    return bitcast(word << (24 - index * 8), Type::kI32) >> 24;
  }
  Expr multiply_add(Expr a, Expr b, Expr sum) const { return dtype_ == DType::kI8 ? a * b + sum : fma(a, b, sum); }

  Exprs multiply(const Exprs& rows, const Exprs& columns, Exprs sums) const {
    for (int element = 0; element < own_elements(); ++element) {
      const int row = element / own_columns();
      const int column = element % own_columns();
      for (int i = 0; i < shape_.k; ++i)
        sums[element] = multiply_add(rows[row * shape_.k + i], columns[column * shape_.k + i], sums[element]);
    }
    return sums;
  }

  // Four neighbouring lanes have the elements of a chunk.
  void store(Memory array, Expr start, Expr pitch, const Exprs& sums) {
    for (int element = 0; element < own_elements(); ++element) {
      const Expr word = bitcast(sums[element], Type::kU32);
      const Expr chunk =
          k_.add(Op::kCompose, Type::kU32x4, {word, shuffle_xor(word, 1), shuffle_xor(word, 2), shuffle_xor(word, 3)});
      k_.when(k_.thread() % 4 == 0,
              [&] { array.store(start + row_of(element) * pitch + column_of(element) / 4, chunk); });
    }
  }

  const KernelIr& source_;
  Kernel k_;
  FragmentShape shape_;
  int lanes_;
  DType dtype_;
  Type number_ = dtype_ == DType::kI8 ? Type::kI32 : Type::kF32;
  std::map<ValueId, Exprs> values_;
  std::map<ValueId, std::vector<Var>> variables_;
};

}  // namespace

KernelIr emulate_fragments(const KernelIr& kernel, const Target& target) {
  if (!target.fragment || !kernel.uses_fragments()) return kernel;
  return FragmentEmulator(kernel, *target.fragment, target.subgroup_size, target.fragment_dtype).run();
}

}  // namespace pumice::gpu
