// What all compilations of one model share: the device, its back end, and the programs and weights already on it.
#include "runtime/compiler.hpp"

#include <algorithm>
#include <cstring>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "base/parallel.hpp"
#include "cpu/backend.hpp"
#include "gpu/backend.hpp"
#include "plan/relayout.hpp"

namespace pumice::runtime {
namespace {

std::unique_ptr<plan::Backend> create_backend(const Target& target) {
  return target.kind == Target::Kind::kCpu ? cpu::create_backend(target) : gpu::create_backend(target);
}

void fill(const plan::Tensor& weight, std::span<std::byte> bytes) {
  const size_t used = weight.elements.constant() * size_of(weight.dtype);
  if (weight.pack) {
    std::memset(bytes.data(), 0, bytes.size());
    weight.pack(bytes.first(used));
  } else if (weight.literal) {
    const plan::Layout flat = plan::Layout::dense({weight.elements});
    plan::relayout(*weight.literal, flat, bytes, weight.dtype, flat);
    std::ranges::fill(bytes.subspan(used), std::byte{0});
    weight.literal->release_pages();
  }
}

std::vector<plan::TensorId> weights_in_use(const plan::Plan& plan) {
  std::set<plan::TensorId> weights;
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment) {
      for (const plan::TensorId tensor : step.reads()) {
        if (plan.tensors[tensor].role == plan::Tensor::Role::kWeight) weights.insert(tensor);
      }
    }
  }
  return {weights.begin(), weights.end()};
}

}  // namespace

Compiler::Compiler(Device device, std::optional<TuneOptions> tuning)
    : device_(std::move(device)),
      backend_(create_backend(target())),
      tuner_(hal(), *backend_, std::move(tuning)),
      programs_(hal()) {}

std::shared_ptr<hal::Buffer> Compiler::upload(const plan::Tensor& weight) {
  const uint64_t size = plan::reserved_bytes(weight, {});
  // The CPU's buffers are filled in place.
  std::shared_ptr<hal::Buffer> buffer =
      target().kind == Target::Kind::kCpu ? hal().allocate(size, hal::Memory::kDevice) : nullptr;
  const auto staging = std::make_unique_for_overwrite<std::byte[]>(buffer ? 0 : size);  // NOLINT(*-avoid-c-arrays)
  const std::span bytes(buffer ? buffer->mapped() : staging.get(), size);
  fill(weight, bytes);

  const ContentHash hash = hash_of(bytes);
  {
    const std::scoped_lock lock(mutex_);
    if (auto known = weights_[hash].lock()) return known;
  }
  if (!buffer) {
    buffer = hal().allocate(size, hal::Memory::kDevice);
    hal().write({buffer, 0, size}, bytes);
  }
  const std::scoped_lock lock(mutex_);
  weights_[hash] = buffer;
  return buffer;
}

std::vector<hal::BufferRange> Compiler::upload_weights(plan::Plan& plan) {
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
  }
  const Activity activity({.what = "weights"});
  const std::vector<plan::TensorId> weights = weights_in_use(plan);
  std::vector<hal::BufferRange> ranges(plan.tensors.size());
  run_in_parallel(weights.size(), [&](size_t i) {
    const std::shared_ptr<hal::Buffer> buffer = upload(plan.tensors[weights[i]]);
    ranges[weights[i]] = {buffer, 0, buffer->size()};
  });
  for (plan::Tensor& tensor : plan.tensors) {
    tensor.literal.reset();
    if (tensor.pack) tensor.pack = [](std::span<std::byte>) { internal_error("a weight is packed twice"); };
  }
  return ranges;
}

std::vector<std::shared_ptr<hal::Program>> Compiler::build(std::span<const hal::ProgramSource* const> sources) {
  std::vector<std::shared_ptr<hal::Program>> programs(sources.size());
  std::map<ContentHash, std::vector<size_t>> users;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!std::holds_alternative<hal::HostKernel>(sources[i]->code)) {
      users[hash_of_code(*sources[i])].push_back(i);
    } else {
      programs[i] = hal().build(*sources[i]);
      const std::scoped_lock lock(mutex_);
      host_kernels_.insert(sources[i]->name);
    }
  }

  std::vector<ContentHash> missing;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [hash, indices] : users) {
      if (!shaders_.contains(hash)) missing.push_back(hash);
    }
  }
  run_in_parallel(missing.size(), [&](size_t i) {
    std::shared_ptr<hal::Program> program;
    try {
      program = programs_.build(*sources[users.at(missing[i]).front()]);
    } catch (const UnsupportedError& error) {
      log_message(LogLevel::kWarning, error.what());
    }
    const std::scoped_lock lock(mutex_);
    shaders_.emplace(missing[i], std::move(program));
  });
  programs_.trim();

  const std::scoped_lock lock(mutex_);
  for (const auto& [hash, indices] : users) {
    for (const size_t i : indices) programs[i] = shaders_.at(hash);
  }
  return programs;
}

uint64_t Compiler::programs_built() const {
  const std::scoped_lock lock(mutex_);
  return shaders_.size() + host_kernels_.size();
}

uint64_t Compiler::weight_bytes() const {
  const std::scoped_lock lock(mutex_);
  uint64_t total = 0;
  for (const auto& [hash, weight] : weights_) {
    if (const auto buffer = weight.lock()) total += buffer->size();
  }
  return total;
}

}  // namespace pumice::runtime
