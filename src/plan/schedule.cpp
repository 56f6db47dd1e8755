// Ordering steps into waves, and then placing temporaries in arenas.
#include "plan/schedule.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/hash_map.hpp"
#include "base/integers.hpp"

namespace pumice::plan {
namespace {

// From this size a tensor has left the caches anyway, and how many of them are alive at once matters more.
constexpr int64_t kWorthReordering = int64_t{1} << 20;

// Each step goes into the first wave after all that write what it touches, or read what it writes. Steps that fill
// parts of one tensor take turns too, as their ranges interleave.
std::vector<Wave> order_in_waves(const Segment& segment) {
  std::vector<Wave> waves;
  HashMap<TensorId, size_t> ready_at;
  HashMap<TensorId, size_t> free_at;
  for (size_t index = 0; index < segment.size(); ++index) {
    const std::vector<TensorId> reads = segment[index].reads();
    const std::vector<TensorId> writes = segment[index].writes();
    size_t wave = 0;
    for (const TensorId tensor : reads) wave = std::max(wave, ready_at[tensor]);
    for (const TensorId tensor : writes) wave = std::max({wave, ready_at[tensor], free_at[tensor]});
    for (const TensorId tensor : reads) free_at[tensor] = std::max(free_at[tensor], wave + 1);
    for (const TensorId tensor : writes) ready_at[tensor] = wave + 1;
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(index);
  }
  return waves;
}

// For a device that runs one step at a time. The plan's order suits its caches, but advances parallel branches in turn,
// which keeps all their tensors alive. So a step that frees much more than it takes goes as soon as it can.
class SerialOrder {
 public:
  SerialOrder(const Plan& plan, const Segment& segment, Capacity capacity) : nodes_(segment.size()) {
    for (size_t index = 0; index < segment.size(); ++index) {
      for (const TensorId tensor : segment[index].reads()) note_use(index, tensor, false);
      for (const TensorId tensor : segment[index].writes()) note_use(index, tensor, true);
      if (nodes_[index].waits_for == 0) ready_.insert(index);
    }
    for (auto& [id, tensor] : tensors_) {
      if (plan.tensors[id].role == Tensor::Role::kTemporary)
        tensor.bytes = static_cast<int64_t>(reserved_bytes(plan.tensors[id], capacity));
    }
  }

  std::vector<Wave> take() && {
    std::vector<Wave> waves;
    std::vector<size_t> urgent;
    while (!ready_.empty() || !urgent.empty()) {
      const size_t index = urgent.empty() ? ready_.extract(ready_.begin()).value() : urgent.back();
      if (!urgent.empty()) urgent.pop_back();
      waves.push_back({index});
      for (const TensorId tensor : nodes_[index].tensors) ++tensors_[tensor].uses_done;
      for (const size_t follower : nodes_[index].followers) {
        if (--nodes_[follower].waits_for > 0) continue;
        if (bytes_freed_by(follower) >= kWorthReordering) {
          urgent.push_back(follower);
        } else {
          ready_.insert(follower);
        }
      }
    }
    return waves;
  }

 private:
  struct Node {
    std::vector<TensorId> tensors;
    std::vector<size_t> followers;
    int waits_for = 0;
  };
  struct Uses {
    std::optional<size_t> last_writer;
    std::vector<size_t> readers;  // since then
    int64_t bytes = 0;
    int uses = 0;
    int uses_done = 0;
  };

  void note_use(size_t index, TensorId id, bool writes) {
    const auto wait_for = [&](size_t earlier) {
      if (earlier == index) return;
      nodes_[earlier].followers.push_back(index);
      ++nodes_[index].waits_for;
    };
    Uses& tensor = tensors_[id];
    ++tensor.uses;
    nodes_[index].tensors.push_back(id);
    if (tensor.last_writer) wait_for(*tensor.last_writer);
    if (writes) {
      std::ranges::for_each(std::exchange(tensor.readers, {}), wait_for);
      tensor.last_writer = index;
    } else {
      tensor.readers.push_back(index);
    }
  }

  int64_t bytes_freed_by(size_t index) {
    int64_t bytes = 0;
    for (const TensorId id : nodes_[index].tensors) {
      const Uses& tensor = tensors_[id];
      if (tensor.uses_done == 0) bytes -= tensor.bytes;
      if (tensor.uses_done + 1 == tensor.uses) bytes += tensor.bytes;
    }
    return bytes;
  }

  std::vector<Node> nodes_;
  HashMap<TensorId, Uses> tensors_;
  std::set<size_t> ready_;
};

// Best fit, over arenas that grow at their ends.
class Allocator {
 public:
  explicit Allocator(const Target& target)
      : alignment_(target.binding_alignment), arena_limit_(target.max_buffer_bytes) {}

  ArenaRange allocate(uint64_t size) {
    const uint64_t padded = round_up(size, alignment_);
    std::optional<ArenaRange> best;
    for (uint32_t arena = 0; arena < arenas_.size(); ++arena) {
      for (const auto& [offset, length] : arenas_[arena].gaps) {
        if (length >= padded && (!best || length < best->size)) best = ArenaRange{arena, offset, length};
      }
    }
    const ArenaRange gap = best ? *best : grow(padded);
    Gaps& gaps = arenas_[gap.arena].gaps;
    gaps.erase(gap.offset);
    if (gap.size > padded) gaps[gap.offset + padded] = gap.size - padded;
    return {gap.arena, gap.offset, size};
  }

  void release(const ArenaRange& range) {
    Gaps& gaps = arenas_[range.arena].gaps;
    const auto gap = gaps.emplace(range.offset, round_up(range.size, alignment_)).first;
    const auto join_next = [&](Gaps::iterator left) {
      const auto right = std::next(left);
      if (right == gaps.end() || left->first + left->second != right->first) return;
      left->second += right->second;
      gaps.erase(right);
    };
    join_next(gap);
    if (gap != gaps.begin()) join_next(std::prev(gap));
  }

  std::vector<uint64_t> sizes() const {
    std::vector<uint64_t> sizes(arenas_.size());
    std::ranges::transform(arenas_, sizes.begin(), &Arena::size);
    return sizes;
  }

 private:
  using Gaps = std::map<uint64_t, uint64_t>;  // offset to length

  struct Arena {
    uint64_t size = 0;
    Gaps gaps;

    uint64_t used_end() const {
      return !gaps.empty() && gaps.rbegin()->first + gaps.rbegin()->second == size ? gaps.rbegin()->first : size;
    }
  };

  ArenaRange grow(uint64_t size) {
    if (arenas_.empty() || arenas_.back().used_end() + size > arena_limit_) arenas_.emplace_back();
    const uint64_t offset = arenas_.back().used_end();
    arenas_.back().size = offset + size;
    return {static_cast<uint32_t>(arenas_.size() - 1), offset, size};
  }

  uint64_t alignment_;
  uint64_t arena_limit_;
  std::vector<Arena> arenas_;
};

// The waves from the first that touches a temporary to the last.
struct Lifetime {
  size_t segment = 0;
  size_t first_wave = 0;
  size_t last_wave = 0;
  bool crosses_segments = false;
};

std::vector<std::optional<Lifetime>> find_lifetimes(const Plan& plan, const std::vector<std::vector<Wave>>& waves) {
  std::vector<std::optional<Lifetime>> lifetimes(plan.tensors.size());
  for (size_t segment = 0; segment < waves.size(); ++segment) {
    for (size_t wave = 0; wave < waves[segment].size(); ++wave) {
      const auto touch = [&](TensorId tensor) {
        if (plan.tensors[tensor].role != Tensor::Role::kTemporary) return;
        Lifetime& lifetime = lifetimes[tensor] ? *lifetimes[tensor] : lifetimes[tensor].emplace(segment, wave);
        lifetime.last_wave = wave;
        lifetime.crosses_segments |= lifetime.segment != segment;
      };
      for (const size_t step : waves[segment][wave]) {
        std::ranges::for_each(plan.segments[segment][step].reads(), touch);
        std::ranges::for_each(plan.segments[segment][step].writes(), touch);
      }
    }
  }
  return lifetimes;
}

}  // namespace

Schedule schedule(const Plan& plan, const std::vector<std::vector<uint64_t>>& scratch_bytes, Capacity capacity,
                  const Target& target) {
  struct Events {
    std::vector<TensorId> born, dying;
  };
  std::vector<std::vector<Events>> events;  // of each wave
  Schedule result;
  result.temporaries.resize(plan.tensors.size());
  for (const Segment& segment : plan.segments) {
    result.waves.push_back(target.is_serial ? SerialOrder(plan, segment, capacity).take() : order_in_waves(segment));
    result.scratch.emplace_back(segment.size());
    events.emplace_back(result.waves.back().size());
  }

  Allocator allocator(target);
  const auto place = [&](TensorId tensor) {
    result.temporaries[tensor] = allocator.allocate(reserved_bytes(plan.tensors[tensor], capacity));
  };
  // What crosses from one segment to another keeps its place throughout, since the host may repeat segments.
  const std::vector<std::optional<Lifetime>> lifetimes = find_lifetimes(plan, result.waves);
  for (TensorId tensor = 0; tensor < lifetimes.size(); ++tensor) {
    const std::optional<Lifetime>& lifetime = lifetimes[tensor];
    if (!lifetime) continue;
    if (lifetime->crosses_segments) {
      place(tensor);
    } else {
      events[lifetime->segment][lifetime->first_wave].born.push_back(tensor);
      events[lifetime->segment][lifetime->last_wave].dying.push_back(tensor);
    }
  }
  for (size_t segment = 0; segment < plan.segments.size(); ++segment) {
    std::vector<ArenaRange>& scratch = result.scratch[segment];
    for (size_t wave = 0; wave < result.waves[segment].size(); ++wave) {
      Wave with_scratch = result.waves[segment][wave];
      std::erase_if(with_scratch, [&](size_t step) { return scratch_bytes[segment][step] == 0; });
      std::ranges::for_each(events[segment][wave].born, place);
      for (const size_t step : with_scratch)
        scratch[step] = allocator.allocate(round_up(scratch_bytes[segment][step], kBindingUnit));
      for (const size_t step : with_scratch) allocator.release(scratch[step]);
      for (const TensorId tensor : events[segment][wave].dying) allocator.release(result.temporaries[tensor]);
    }
  }
  result.arenas = allocator.sizes();
  return result;
}

}  // namespace pumice::plan
