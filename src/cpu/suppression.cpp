// Non-maximum suppression. One class of one image is one thread's work, which starts by finding the few scores that
// pass.
#include <algorithm>

#include "cpu/standalone.hpp"

namespace pumice::cpu {
namespace {

struct Corners {
  std::array<float, 2> low;
  std::array<float, 2> high;

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  bool overlaps(const Corners& other, float ratio) const {
    const auto side = [&](int axis) {
      return std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]);
    };
    const float shared = std::max(side(0), 0.0f) * std::max(side(1), 0.0f);
    return (shared > 0 ? shared / (area() + other.area() - shared) : 0) > ratio;
  }
};

// Greater for a higher score, and among equal scores for an earlier position.
uint64_t candidate_of(float score, int64_t position) {
  return uint64_t{ordered_bits_of(score)} << 32 | ~static_cast<uint32_t>(position);
}

class Suppression final : public Routine {
 public:
  Suppression(const plan::Standalone& standalone, Specializer& specializer)
      : simd_(specializer.simd()), result_(specializer.view(standalone.result)) {
    for (const plan::Access& operand : standalone.operands) operands_.push_back(specializer.view(operand));
    boxes_ = operands_[1].axes[2].extent();
    WorkspaceLayout workspace;
    candidates_ = workspace.reserve<uint64_t>(boxes_);
    taken_ = workspace.reserve<Corners>(boxes_);
    work_ = work_of(result_.axes[0].extent() * result_.axes[1].extent(), boxes_, workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    const int64_t limit = result_.axes[2].extent();
    const int64_t most = std::min<int64_t>(limit, *operands_[2].origin<int32_t>(bindings));
    const float ratio = *operands_[3].origin<float>(bindings);
    const float* least = operands_.size() > 4 ? operands_[4].origin<float>(bindings) : nullptr;
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const Corners* boxes = operands_[0].origin<Corners>(bindings) + item.index / result_.axes[1].extent() * boxes_;
      const float* scores = operands_[1].origin<float>(bindings) + item.index * boxes_;
      uint64_t* const heap = candidates_.in(item.workspace);
      uint64_t* end = heap;
      for (int64_t position = 0; position < boxes_; ++position) {
        if (least != nullptr) position += simd_.find_above(scores + position, boxes_ - position, *least);
        if (position < boxes_ && (least == nullptr || scores[position] > *least))
          *end++ = candidate_of(scores[position], position);
      }
      std::make_heap(heap, end);

      int32_t* result = result_.origin<int32_t>(bindings) + item.index * limit;
      Corners* const taken = taken_.in(item.workspace);
      int64_t count = 0;
      for (; end != heap && count < most; --end) {
        const uint32_t position = ~static_cast<uint32_t>(*heap);
        std::pop_heap(heap, end);
        const Corners& box = boxes[position];
        if (std::any_of(taken, taken + count, [&](const Corners& other) { return box.overlaps(other, ratio); }))
          continue;
        taken[count] = box;
        result[count++] = static_cast<int32_t>(position);
      }
      std::fill(result + count, result + limit, -1);
    });
  }

 private:
  const Simd& simd_;
  std::vector<View> operands_;
  View result_;
  int64_t boxes_ = 0;
  Place<uint64_t> candidates_;
  Place<Corners> taken_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_suppression(const plan::Standalone& standalone, Specializer& specializer) {
  return std::make_unique<Suppression>(standalone, specializer);
}

}  // namespace pumice::cpu
