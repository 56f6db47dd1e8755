// Building a kernel again with some instructions replaced, which is how each pass on the kernel IR works.
#include "gpu/lowering/rewrite.hpp"

#include <vector>

namespace pumice::gpu {

void rewrite(const KernelIr& source, Kernel& k, const Rule& rule) {
  std::vector<Expr> values;
  values.reserve(source.instructions.size());
  for (const Instruction& instruction : source.instructions) {
    std::vector<Expr> operands;
    operands.reserve(instruction.operands.size());
    for (const ValueId operand : instruction.operands) operands.push_back(values[operand]);
    const std::optional<Expr> replacement = rule(instruction, operands);
    values.push_back(replacement ? *replacement
                                 : k.add(instruction.op, instruction.type, operands, instruction.immediate));
  }
}

Expr access_at(Kernel& k, const Instruction& access, std::span<const Expr> operands, Expr index) {
  std::vector<Expr> moved(operands.begin(), operands.end());
  moved[0] = index;
  return k.add(access.op, access.type, moved, access.immediate);
}

}  // namespace pumice::gpu
