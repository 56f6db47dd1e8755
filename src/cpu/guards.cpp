// The checked mode on the CPU, where kernels are compiled ahead and cannot be made to check each access.
#include "cpu/guards.hpp"

#include <algorithm>
#include <cstring>

#include "base/machine.hpp"
#include "cpu/routine.hpp"
#include "plan/checks.hpp"

namespace pumice::cpu {
namespace {

// A guard is as long as its tensor, so that being a row or a plane out still lands in it, but within these limits.
constexpr size_t kShortestGuard = size_t{16} << 10;
constexpr size_t kLongestGuard = size_t{1} << 20;

bool are_equal(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0;
}

class GuardedCopy {
 public:
  GuardedCopy(std::span<const std::byte> original, std::byte filler)
      : guard_(round_up(std::clamp(original.size(), kShortestGuard, kLongestGuard), plan::kBindingUnit), filler),
        size_(original.size()),
        memory_(allocate_host_memory(size_ + 2 * guard_.size())) {
    std::ranges::copy(guard_, std::ranges::copy(original, std::ranges::copy(guard_, memory_.get()).out).out);
  }

  std::span<std::byte> contents() const { return {memory_.get() + guard_.size(), size_}; }
  bool has_whole_guards() const {
    return are_equal(guard_, {memory_.get(), guard_.size()}) &&
           are_equal(guard_, {contents().data() + size_, guard_.size()});
  }

 private:
  std::vector<std::byte> guard_;
  size_t size_;
  HostMemory memory_;
};

struct BoundTensor {
  Size elements;
  size_t element_bytes = 1;
  bool is_written = false;
};

class GuardedKernel {
 public:
  GuardedKernel(HostKernel kernel, std::vector<BoundTensor> operands, size_t symbol_count)
      : kernel_(std::move(kernel)), operands_(std::move(operands)), symbol_count_(symbol_count) {}

  // The symbols are bound first, and the bounds-violation flag last.
  void operator()(Bindings bindings, ThreadPool& threads) const {
    const std::span symbols(reinterpret_cast<const int64_t*>(bindings.front()), symbol_count_);
    std::vector<std::span<std::byte>> tensors;
    tensors.reserve(operands_.size());
    for (size_t i = 0; i < operands_.size(); ++i) {
      const auto count = static_cast<size_t>(std::max<int64_t>(operands_[i].elements.evaluate(symbols), 0));
      tensors.emplace_back(bindings[i], count * operands_[i].element_bytes);
    }
    const std::vector<GuardedCopy> among_zeros = run_on_copies(tensors, std::byte{0}, threads);
    const std::vector<GuardedCopy> among_nans = run_on_copies(tensors, std::byte{0xFF}, threads);

    const auto raise = [&](plan::BoundsViolation violation) { *bindings.back() |= static_cast<std::byte>(violation); };
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::span<const std::byte> result = among_nans[i].contents();
      if (!among_zeros[i].has_whole_guards() || !among_nans[i].has_whole_guards()) raise(plan::BoundsViolation::kWrite);
      if (operands_[i].is_written) {
        if (!are_equal(result, among_zeros[i].contents())) raise(plan::BoundsViolation::kRead);
        std::ranges::copy(result, tensors[i].begin());
      } else if (!are_equal(result, tensors[i])) {
        raise(plan::BoundsViolation::kWrite);
      }
    }
  }

 private:
  std::vector<GuardedCopy> run_on_copies(std::span<const std::span<std::byte>> tensors, std::byte filler,
                                         ThreadPool& threads) const {
    std::vector<GuardedCopy> copies;
    std::vector<std::byte*> addresses;
    copies.reserve(tensors.size());
    addresses.reserve(tensors.size());
    for (const std::span<std::byte> tensor : tensors) {
      addresses.push_back(copies.emplace_back(tensor, filler).contents().data());
    }
    kernel_(addresses, threads);
    return copies;
  }

  HostKernel kernel_;
  std::vector<BoundTensor> operands_;
  size_t symbol_count_;
};

}  // namespace

plan::Kernel with_guards(const plan::Plan& plan, const plan::Step& step, plan::Capacity capacity, plan::Kernel kernel) {
  const std::vector<plan::TensorId> writes = step.writes();
  for (plan::Launch& launch : kernel.launches) {
    std::vector<BoundTensor> operands;
    operands.reserve(launch.bindings.size());
    for (const plan::TensorId id : launch.bindings) {
      operands.push_back(
          {plan.tensors[id].elements, size_of(plan.tensors[id].dtype), std::ranges::find(writes, id) != writes.end()});
    }
    auto& code = std::get<HostKernel>(launch.program.code);
    code = GuardedKernel(std::move(code), std::move(operands), capacity.size());
    launch.bindings.push_back(plan::violation_flag_of(plan, step));
  }
  return kernel;
}

}  // namespace pumice::cpu
