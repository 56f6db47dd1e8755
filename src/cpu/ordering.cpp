// Scans and sorts. A row is one thread's work.
#include "cpu/ordering.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "base/check.hpp"

namespace pumice::cpu {
namespace {

template <typename T>
T combined(ScalarOp op, T total, T term) {
  if (op == ScalarOp::kMin || op == ScalarOp::kMax) {
    if (std::isnan(term)) return term;
    return op == ScalarOp::kMin ? std::min(total, term) : std::max(total, term);
  }
  // Unsigned arithmetic wraps, where signed arithmetic would be undefined.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto a = static_cast<Wrapping>(total), b = static_cast<Wrapping>(term);
  return static_cast<T>(op == ScalarOp::kAdd ? a + b : a * b);
}

template <typename T>
class Scan final : public Routine {
 public:
  Scan(ScalarOp op, const plan::Ordering& ordering, Specializer& specializer)
      : op_(op), terms_(specializer.view(ordering.operands[0])), result_(specializer.view(ordering.result)) {
    if (ordering.operands.size() > 1) groups_ = specializer.view(ordering.operands[1]);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    const int64_t length = result_.axes[1].extent();
    threads.parallel_for(work_of(result_.axes[0].extent(), 4 * length, {}), [&](const ThreadPool::Item& item) {
      const T* terms = terms_.at<T>(item.index, bindings);
      const int32_t* groups = groups_ ? groups_->at<int32_t>(item.index, bindings) : nullptr;
      const auto group = [&](int64_t at) { return groups_ ? groups[groups_->axes[1].offset(at)] : 0; };
      T* result = result_.at<T>(item.index, bindings);
      // Floats are combined in f64, so that the error does not grow with the row.
      using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
      Total total = 0;
      for (int64_t at = 0; at < length; ++at) {
        const Total term = terms[terms_.axes[1].offset(at)];
        total = at == 0 || group(at) != group(at - 1) ? term : combined(op_, total, term);
        result[result_.axes[1].offset(at)] = static_cast<T>(total);
      }
    });
  }

 private:
  ScalarOp op_;
  View terms_;
  std::optional<View> groups_;
  View result_;
};

class Sort final : public Routine {
 public:
  Sort(const plan::Ordering& ordering, Specializer& specializer)
      : keys_(specializer.view(ordering.operands[0])), result_(specializer.view(ordering.result)) {
    const int64_t length = result_.axes[1].extent();
    WorkspaceLayout workspace;
    entries_ = workspace.reserve<uint64_t>(length);
    work_ = work_of(result_.axes[0].extent(), 8 * length * std::bit_width(static_cast<uint64_t>(length)), workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const uint32_t* keys = keys_.at<uint32_t>(item.index, bindings);
      const int64_t words = keys_.axes[2].extent();
      const auto key = [&](uint32_t position, int64_t word) -> uint64_t {
        return word < words ? keys[keys_.axes[1].offset(position) + keys_.axes[2].offset(word)] : 0;
      };
      // An entry is a key's first word above its position, so most comparisons look no further.
      const std::span entries(entries_.in(item.workspace), result_.axes[1].extent());
      for (uint32_t position = 0; position < entries.size(); ++position)
        entries[position] = key(position, 0) << 32 | position;
      const auto precedes = [&](uint64_t a, uint64_t b) {
        for (int64_t word = 1; word < words && a >> 32 == b >> 32; ++word) {
          const uint64_t left = key(static_cast<uint32_t>(a), word), right = key(static_cast<uint32_t>(b), word);
          if (left != right) return left < right;
        }
        return a < b;
      };
      if (!std::ranges::is_sorted(entries, precedes)) std::ranges::sort(entries, precedes);
      auto* result = result_.at<int32_t>(item.index, bindings);
      for (int64_t at = 0; at < std::ssize(entries); ++at)
        result[result_.axes[1].offset(at)] = static_cast<int32_t>(entries[at]);
    });
  }

 private:
  View keys_;
  View result_;
  Place<uint64_t> entries_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_ordering(const plan::Ordering& ordering, Specializer& specializer) {
  const auto* scan = std::get_if<op::Scan>(&ordering.op);
  if (scan == nullptr) return std::make_unique<Sort>(ordering, specializer);
  const DType dtype = specializer.tensor(ordering.spare).dtype;
  require<UnsupportedError>(specializer.tensor(ordering.operands[0].tensor).dtype == dtype &&
                                specializer.tensor(ordering.result.tensor).dtype == dtype,
                            "the CPU does not scan 16-bit floats");
  const auto make = [&]<typename T>(T) { return std::make_unique<Scan<T>>(scan->op, ordering, specializer); };
  // clang-format off
  switch (dtype) {
    case DType::kI32: return make(int32_t{});
    case DType::kI64: return make(int64_t{});
    case DType::kU32: return make(uint32_t{});
    case DType::kU64: return make(uint64_t{});
    case DType::kF32: return make(float{});
    default: return make(double{});
  }
  // clang-format on
}

}  // namespace pumice::cpu
