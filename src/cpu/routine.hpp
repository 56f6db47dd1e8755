// Routines: steps made ready to run for one set of sizes, and what they are made from.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/machine.hpp"
#include "base/thread_pool.hpp"
#include "cpu/axis_map.hpp"
#include "cpu/simd/simd.hpp"
#include "plan/plan.hpp"

namespace pumice::cpu {

using Bindings = std::span<std::byte* const>;

/// It never changes, so several calls may run at once.
class Routine {
 public:
  virtual ~Routine() = default;
  virtual void run(Bindings bindings, ThreadPool& threads) const = 0;
};

/// A plan::Access whose sizes are known.
struct View {
  size_t binding = 0;
  DType dtype = DType::kF32;
  int64_t offset = 0;
  std::vector<AxisMap> axes;

  template <typename T>
  T* origin(Bindings bindings) const {
    return reinterpret_cast<T*>(bindings[binding]) + offset;
  }
  /// Where `index` on the first axis starts.
  template <typename T>
  T* at(int64_t index, Bindings bindings) const {
    return origin<T>(bindings) + axes[0].offset(index);
  }
};

/// The symbolic sizes that a routine was made for. It serves every call in which they have these values.
using Assumptions = std::vector<std::pair<Size, int64_t>>;

/// Turns a step's sizes into numbers and its tensors into bindings, and notes what it has assumed.
class Specializer {
 public:
  Specializer(const plan::Plan& plan, std::span<const plan::TensorId> bound, std::span<const int64_t> symbols,
              const Simd& simd, int threads)
      : plan_(plan), bound_(bound), symbols_(symbols), simd_(simd), threads_(threads) {}

  const Simd& simd() const { return simd_; }
  int threads() const { return threads_; }
  const plan::Tensor& tensor(plan::TensorId id) const { return plan_.tensors[id]; }
  /// Whether the access is to a weight that `pack_weights` made. Its layout gives only the shape then.
  bool is_packed(const plan::Access& access) const { return tensor(access.tensor).pack != nullptr; }
  const Assumptions& assumptions() const { return assumptions_; }

  int64_t value(const Size& size);
  size_t binding(plan::TensorId id) const;
  /// Offsets alone, with no tensor behind them.
  View view(const plan::Layout& layout);
  View view(const plan::Access& access);

 private:
  const plan::Plan& plan_;
  std::span<const plan::TensorId> bound_;
  std::span<const int64_t> symbols_;
  const Simd& simd_;
  int threads_;
  Assumptions assumptions_;
};

/// Rows of floats get this many more, so that those whose length is a power of two do not share a few sets of a cache.
inline constexpr int64_t kAliasPadding = 16;

/// Hands out aligned places in a thread's workspace.
class WorkspaceLayout {
 public:
  template <typename T>
  struct Place {
    size_t offset = 0;
    T* in(std::byte* workspace) const { return reinterpret_cast<T*>(workspace + offset); }
  };

  template <typename T>
  Place<T> reserve(int64_t count) {
    return {std::exchange(bytes_, bytes_ + round_up(count * sizeof(T), kCacheLineBytes))};
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

template <typename T>
using Place = WorkspaceLayout::Place<T>;

/// Work of `count` items that take about `cycles` each.
inline ThreadPool::Work work_of(int64_t count, int64_t cycles, const WorkspaceLayout& workspace) {
  // Handing work to another core, and moving its data there and back, takes a microsecond or two.
  constexpr int64_t kWorthSharing = 8000;
  return {.count = count,
          .grain = ceil_div(kWorthSharing, std::max<int64_t>(cycles, 1)),
          .workspace_bytes = workspace.bytes()};
}

}  // namespace pumice::cpu
