// Scans and sorts. A row is one thread's work.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "base/check.hpp"
#include "cpu/standalone.hpp"

namespace pumice::cpu {
namespace {

template <typename T>
class Scan final : public Routine {
 public:
  Scan(ScalarOp op, const plan::Standalone& standalone, Specializer& specializer)
      : op_(op), terms_(specializer.view(standalone.operands[0])), result_(specializer.view(standalone.result)) {
    if (standalone.operands.size() > 1) groups_ = specializer.view(standalone.operands[1]);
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

// With a limit, the keys stream past the least that have been seen, and most are dismissed a vector at a time.
class Sort final : public Routine {
 public:
  Sort(const plan::Standalone& sort, Specializer& specializer)
      : simd_(specializer.simd()),
        keys_(specializer.view(sort.operands[0])),
        result_(specializer.view(sort.result)),
        length_(keys_.axes[1].extent()),
        wanted_(std::min(length_, result_.axes[1].extent())),
        room_(std::min(length_, 2 * wanted_ + kLeastRoom)) {
    WorkspaceLayout workspace;
    entries_ = workspace.reserve<uint64_t>(room_);
    const int64_t cycles = length_ + 8 * room_ * std::bit_width(static_cast<uint64_t>(length_));
    work_ = work_of(wanted_ > 0 ? result_.axes[0].extent() : 0, cycles, workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const uint32_t* keys = keys_.at<uint32_t>(item.index, bindings);
      const int64_t words = keys_.axes[2].extent();
      const auto key = [&](uint32_t position, int64_t word) -> uint64_t {
        if (word >= words) return 0;
        const uint32_t bits = keys[keys_.axes[1].offset(position) + keys_.axes[2].offset(word)];
        return keys_.dtype == DType::kF32 ? ~ordered_bits_of(std::bit_cast<float>(bits)) : bits;
      };
      // An entry is a key's first word above its position, so most comparisons look no further.
      const auto precedes = [&](uint64_t a, uint64_t b) {
        for (int64_t word = 1; word < words && a >> 32 == b >> 32; ++word) {
          const uint64_t left = key(static_cast<uint32_t>(a), word), right = key(static_cast<uint32_t>(b), word);
          if (left != right) return left < right;
        }
        return a < b;
      };
      uint64_t* const entries = entries_.in(item.workspace);
      int64_t count = 0;
      std::optional<uint64_t> bar;  // what an entry must precede to be of interest
      const auto keep_the_least = [&] {
        std::nth_element(entries, entries + wanted_ - 1, entries + count, precedes);
        count = wanted_;
        bar = entries[wanted_ - 1];
      };
      for (int64_t position = 0; position < length_; ++position) {
        if (count == room_) keep_the_least();
        if (bar) position = next_of_interest(keys, position, *bar);
        if (position == length_) break;
        const uint64_t entry = key(position, 0) << 32 | position;
        if (!bar || precedes(entry, *bar)) entries[count++] = entry;
      }
      if (count > wanted_) keep_the_least();
      if (!std::is_sorted(entries, entries + count, precedes)) std::sort(entries, entries + count, precedes);
      auto* result = result_.at<int32_t>(item.index, bindings);
      for (int64_t at = 0; at < count; ++at) result[result_.axes[1].offset(at)] = static_cast<int32_t>(entries[at]);
    });
  }

 private:
  static constexpr int64_t kLeastRoom = 16;

  // Skips the keys from `position` on that clearly come after the entry `bar`.
  int64_t next_of_interest(const uint32_t* keys, int64_t position, uint64_t bar) const {
    if (keys_.axes[2].extent() == 0 || !keys_.axes[1].is_strided() || keys_.axes[1].stride() != 1) return position;
    if (keys_.dtype != DType::kF32)
      return position + simd_.find_at_most(keys + position, length_ - position, bar >> 32);
    const auto* scores = reinterpret_cast<const float*>(keys);
    return position + simd_.find_above(scores + position, length_ - position, scores[static_cast<uint32_t>(bar)]);
  }

  const Simd& simd_;
  View keys_;
  View result_;
  int64_t length_;
  int64_t wanted_;
  int64_t room_;
  Place<uint64_t> entries_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_ordering(const plan::Standalone& standalone, Specializer& specializer) {
  const auto* scan = std::get_if<op::Scan>(&standalone.op);
  if (scan == nullptr) return std::make_unique<Sort>(standalone, specializer);
  const DType dtype = specializer.tensor(standalone.spare.value()).dtype;
  require<UnsupportedError>(specializer.tensor(standalone.operands[0].tensor).dtype == dtype &&
                                specializer.tensor(standalone.result.tensor).dtype == dtype,
                            "the CPU does not scan 16-bit floats");
  const auto make = [&]<typename T>(T) { return std::make_unique<Scan<T>>(scan->op, standalone, specializer); };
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
