// The checked mode on a GPU: every access to a tensor, to scratch memory or to shared memory checks its index.
//
// A tensor ends at its size in this call, and not at the capacity that was reserved for it. A thread notes its
// out-of-bounds accesses in a variable, and sets the step's bounds-violation flag once, as it ends.
#include "gpu/lowering/lowering.hpp"
#include "gpu/lowering/rewrite.hpp"
#include "plan/checks.hpp"

namespace pumice::gpu {
namespace {

class BoundsChecker {
 public:
  BoundsChecker(const Job& job, uint64_t scratch_bytes, plan::Launch& launch)
      : job_(job),
        launch_(launch),
        source_(draft_of(launch)),
        scratch_bytes_(scratch_bytes),
        context_(job, source_.threads, source_.arrays) {}

  void run(plan::TensorId flag) && {
    const std::vector<Page> pages = job_.pages_of(launch_.bindings);
    for (const ArrayDeclaration& array : source_.arrays) {
      ends_.push_back(array.binding ? end_of(pages[*array.binding], array.element) : End{array.length, array.length});
    }
    rewrite(source_, k_, [&](const Instruction& instruction, std::span<const Expr> operands) {
      return accesses_array(instruction.op) ? std::optional(check(instruction, operands)) : std::nullopt;
    });
    const Memory word = k_.buffer(static_cast<int>(pages.size()), Type::kU32);
    k_.when(violations_ != 0, [&] { word.update(Op::kAtomicOr, 0, violations_); });
    launch_.bindings.push_back(flag);
    launch_.draft = k_.ir();
  }

 private:
  // How many elements of an array lie wholly within its tensor, and how many start there.
  struct End {
    Expr whole;
    Expr started;
  };

  End end_of(const Page& page, Type element) {
    const int bytes = bytes_of(element);
    if (page.tensor == plan::kScratch) return {scratch_bytes_ / bytes, scratch_bytes_ / bytes};
    const Expr count = context_.size(job_.plan.tensors[page.tensor].elements);
    const auto each = static_cast<int>(size_of(job_.dtype(page.tensor)));
    const auto in_page = [&](Expr end) {
      if (job_.count_pages(page.tensor) == 1) return end;
      const uint64_t length = plan::page_bytes(job_.target) / bytes;
      return min(end - min(end, page.index * length), length);
    };
    if (each >= bytes) return {in_page(count * (each / bytes)), in_page(count * (each / bytes))};
    return {in_page(count / (bytes / each)), in_page((count + (bytes / each - 1)) / (bytes / each))};
  }

  // The elements of the array from the first that a fragment touches to the last.
  Expr span_of_fragment(const Instruction& access, Expr pitch) const {
    const auto [m, n, k] = job_.target.fragment.value_or(FragmentShape{});
    const Type type = access.op == Op::kLoadFragment ? access.type : Type::kSumFragment;
    int lines = type == Type::kRightFragment ? k : m;
    int along = type == Type::kLeftFragment ? k : n;
    if (access.op == Op::kLoadFragment && source_.instructions[access.operands[2]].immediate != 0) {
      std::swap(lines, along);
    }
    const int line_bytes =
        along * static_cast<int>(type == Type::kSumFragment ? 4 : size_of(job_.target.fragment_dtype));
    return pitch * (lines - 1) + ceil_div(line_bytes, bytes_of(source_.arrays[access.immediate].element));
  }

  Expr check(const Instruction& access, std::span<const Expr> operands) {
    const ArrayDeclaration& array = source_.arrays[access.immediate];
    const bool is_fragment = access.op == Op::kLoadFragment || access.op == Op::kStoreFragment;
    const bool is_read = access.op == Op::kLoad || access.op == Op::kLoadFragment;
    // A device without narrow storage reaches the last bytes of a tensor through the word that holds them.
    const bool may_overhang = array.element == Type::kU32 && access.op != Op::kStore;
    const Expr end = may_overhang ? ends_[access.immediate].started : ends_[access.immediate].whole;
    const Expr index = operands[0];
    Expr is_inside = index < end;
    if (is_fragment) is_inside = is_inside & (span_of_fragment(access, operands[1]) <= end - index);

    const plan::BoundsViolation in_tensor = is_read ? plan::BoundsViolation::kRead : plan::BoundsViolation::kWrite;
    const plan::BoundsViolation in_shared =
        is_read ? plan::BoundsViolation::kSharedRead : plan::BoundsViolation::kSharedWrite;
    violations_ = violations_ | select(is_inside, 0, static_cast<uint32_t>(array.binding ? in_tensor : in_shared));
    // A load must give a value, and a fragment needs its whole subgroup, so those go to element 0, which always exists.
    if (access.type != Type::kVoid || is_fragment) return access_at(k_, access, operands, select(is_inside, index, 0));
    k_.when(is_inside, [&] { access_at(k_, access, operands, index); });
    return 0;
  }

  const Job& job_;
  plan::Launch& launch_;
  const KernelIr source_;
  uint64_t scratch_bytes_;
  Context context_;
  Kernel& k_ = context_.k;
  const Var violations_ = k_.var(0);
  std::vector<End> ends_;  // by array
};

plan::Launch poison_scratch(const Job& job, uint64_t bytes) {
  const auto chunks = static_cast<int64_t>(ceil_div(bytes, kChunkBytes));
  return launch_over_chunks(job, "poison", {plan::kScratch}, chunks, [](std::span<const Memory> arrays, Expr index) {
    constexpr uint32_t kNan = UINT32_MAX;
    arrays[0].store(index, Kernel::of({index}).add(Op::kCompose, Type::kU32x4, {kNan, kNan, kNan, kNan}));
  });
}

}  // namespace

void check_bounds(const Job& job, plan::Kernel& kernel) {
  const plan::TensorId flag = plan::violation_flag_of(job.plan, job.step);
  for (plan::Launch& launch : kernel.launches) BoundsChecker(job, kernel.scratch_bytes, launch).run(flag);
  if (kernel.scratch_bytes > 0)
    kernel.launches.insert(kernel.launches.begin(), poison_scratch(job, kernel.scratch_bytes));
}

}  // namespace pumice::gpu
