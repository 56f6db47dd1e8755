// Building a kernel again with some instructions replaced, which is how each pass on the kernel IR works.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "gpu/lang/kernel.hpp"

namespace pumice::gpu {

/// Gives what stands for an instruction, whose operands are rewritten already, or nothing to have it copied.
using Rule = std::function<std::optional<Expr>(const Instruction& instruction, std::span<const Expr> operands)>;

/// Appends the instructions of `source` to `k`. The arrays of `k` must start with one for each of the source's.
void rewrite(const KernelIr& source, Kernel& k, const Rule& rule);

/// Whether the operation's immediate is an array, and its first operand an index into that.
constexpr bool accesses_array(Op op) { return Op::kLoad <= op && op <= Op::kStoreFragment; }

/// Copies an access to an array, but for its index.
Expr access_at(Kernel& k, const Instruction& access, std::span<const Expr> operands, Expr index);

}  // namespace pumice::gpu
