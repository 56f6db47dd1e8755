// Kernels with more operands than the device binds, which Vulkan lets be as few as four.
//
// The smallest operands are copied side by side into scratch memory, the kernel uses them there, and those that it
// writes are copied back. Fusion keeps to the device's limit where it has a choice, so this is the last resort.
#include <algorithm>
#include <map>
#include <set>

#include "base/check.hpp"
#include "gpu/lowering/lowering.hpp"
#include "gpu/lowering/rewrite.hpp"

namespace pumice::gpu {
namespace {

using plan::kScratch;
using plan::TensorId;

// Where each bundled tensor starts in scratch memory, in bytes.
using Bundle = std::map<TensorId, uint64_t>;

// Takes tensors out of `bindings` until the rest fit, and places them in scratch memory from `end` on.
Bundle choose_bundle(const Job& job, std::vector<TensorId>& bindings, uint64_t& end) {
  const int needed = job.count_bindings(bindings);
  const auto bytes = [&](TensorId tensor) { return plan::reserved_bytes(job.plan.tensors[tensor], job.capacity); };
  std::erase(bindings, kScratch);
  std::ranges::stable_sort(bindings, std::greater(), bytes);
  Bundle bundle;
  while (job.count_bindings(bindings) >= job.target.max_bindings) {
    bundle[bindings.back()] = std::exchange(end, end + bytes(bindings.back()));
    bindings.pop_back();
  }
  require<UnsupportedError>(end <= job.target.max_binding_bytes, "it needs {} buffers, and the device binds {}", needed,
                            job.target.max_bindings);
  bindings.push_back(kScratch);
  return bundle;
}

// Points the launch's arrays at `bindings`, or into the bundle. Returns the tensors that it writes.
std::set<TensorId> rebind(const Job& job, plan::Launch& launch, std::vector<TensorId> bindings, const Bundle& bundle) {
  const std::vector<Page> before = job.pages_of(launch.bindings);
  const std::vector<Page> after = job.pages_of(bindings);
  std::vector<ArrayDeclaration> arrays = draft_of(launch).arrays;
  std::vector<uint64_t> starts(arrays.size());
  std::set<TensorId> written;
  for (size_t id = 0; id < arrays.size(); ++id) {
    std::optional<int>& binding = arrays[id].binding;
    if (!binding) continue;
    Page page = before[*binding];
    if (arrays[id].is_written) written.insert(page.tensor);
    if (const auto bundled = bundle.find(page.tensor); bundled != bundle.end()) {
      starts[id] = bundled->second / bytes_of(arrays[id].element);
      page = {kScratch, 0};
    }
    binding = static_cast<int>(std::ranges::find(after, page) - after.begin());
  }
  Kernel k(draft_of(launch).threads, std::move(arrays));
  rewrite(draft_of(launch), k, [&](const Instruction& instruction, std::span<const Expr> x) -> std::optional<Expr> {
    if (!accesses_array(instruction.op)) return std::nullopt;
    return access_at(k, instruction, x, x[0] + starts[instruction.immediate]);
  });
  launch.draft = k.ir();
  launch.bindings = std::move(bindings);
  return written;
}

enum class Direction : uint8_t { kIn, kOut };

plan::Launch launch_copy(const Job& job, TensorId tensor, uint64_t start, Direction direction) {
  const auto per_chunk = static_cast<int64_t>(kChunkBytes / size_of(job.dtype(tensor)));
  const Size chunks = max(ceil_div(job.plan.tensors[tensor].elements, per_chunk), Size(1));
  return launch_over_chunks(job, "bundling", {tensor, kScratch}, chunks, [&](std::span<const Memory> in, Expr index) {
    const Expr bundled = index + start / kChunkBytes;
    direction == Direction::kIn ? in[1].store(bundled, in[0][index]) : in[0].store(index, in[1][bundled]);
  });
}

}  // namespace

void bundle_operands(const Job& job, plan::Kernel& kernel) {
  const uint64_t own_scratch_bytes = round_up(kernel.scratch_bytes, plan::kBindingUnit);
  for (plan::Launch& launch : std::exchange(kernel.launches, {})) {
    if (job.count_bindings(launch.bindings) <= job.target.max_bindings) {
      kernel.launches.push_back(std::move(launch));
      continue;
    }
    std::vector<TensorId> bindings = launch.bindings;
    uint64_t end = own_scratch_bytes;
    const Bundle bundle = choose_bundle(job, bindings, end);
    kernel.scratch_bytes = std::max(kernel.scratch_bytes, end);
    const std::set<TensorId> written = rebind(job, launch, std::move(bindings), bundle);

    // What is written goes in too, as the kernel may write only a part of it.
    for (const auto& [tensor, start] : bundle)
      kernel.launches.push_back(launch_copy(job, tensor, start, Direction::kIn));
    kernel.launches.push_back(std::move(launch));
    for (const auto& [tensor, start] : bundle) {
      if (written.contains(tensor)) kernel.launches.push_back(launch_copy(job, tensor, start, Direction::kOut));
    }
  }
}

}  // namespace pumice::gpu
