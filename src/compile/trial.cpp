// One step on memory of its own, where any of its kernels can be checked and timed.
#include "compile/trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "base/parallel.hpp"
#include "hal/pacing.hpp"
#include "plan/work.hpp"

namespace pumice::compile {
namespace {

using plan::TensorId;

// A NaN in every float type. What a kernel fails to write, or writes by mistake, then shows.
constexpr std::byte kPoison{0xff};

// Random elements repeat after this many. It is a prime, so no stride falls in step with it.
constexpr size_t kPatternLength = 65521;

constexpr size_t kBytesPerTask = size_t{1} << 20;

// Kernels differ in the order of their sums, and in whether they round an operand to the step's narrowest type.
double tolerance_of(const plan::Plan& plan, const plan::Step& step) {
  double tolerance = 2e-4;
  for (const std::vector<TensorId>& tensors : {step.reads(), step.writes()}) {
    for (const TensorId tensor : tensors) {
      const DType dtype = plan.tensors[tensor].block_format ? DType::kF16 : plan.tensors[tensor].dtype;
      if (is_half(dtype)) tolerance = std::max(tolerance, dtype == DType::kF16 ? 1e-2 : 4e-2);
    }
  }
  return tolerance;
}

// Of the finite elements, from a sample.
double root_mean_square(DType dtype, std::span<const std::byte> bytes) {
  const size_t stride = (bytes.size() / size_of(dtype) / kPatternLength | 1) * size_of(dtype);
  double sum = 0;
  double count = 0;
  for (size_t at = 0; at < bytes.size(); at += stride) {
    const double value = Scalar::load(dtype, &bytes[at]).real();
    if (!std::isfinite(value)) continue;
    sum += value * value;
    ++count;
  }
  return std::sqrt(sum / std::max(count, 1.0));
}

std::optional<std::string> compare(DType dtype, std::span<const std::byte> found, std::span<const std::byte> expected,
                                   double tolerance) {
  if (std::memcmp(found.data(), expected.data(), found.size()) == 0) return std::nullopt;
  const double typical = root_mean_square(dtype, expected);
  const auto agree = [&](size_t at) {
    const Scalar a = Scalar::load(dtype, &found[at]);
    const Scalar b = Scalar::load(dtype, &expected[at]);
    if (a == b || !is_float(dtype)) return a == b;
    if (!std::isfinite(b.real())) return std::isnan(a.real()) && std::isnan(b.real());
    return std::abs(a.real() - b.real()) <= tolerance * (std::abs(b.real()) + typical);
  };
  std::atomic<size_t> wrong = found.size();
  run_in_parallel(ceil_div(found.size(), kBytesPerTask), [&](size_t task) {
    const size_t end = std::min(found.size(), (task + 1) * kBytesPerTask);
    for (size_t at = task * kBytesPerTask; at < end && wrong == found.size(); at += size_of(dtype)) {
      if (!agree(at)) wrong = at;
    }
  });
  if (wrong == found.size()) return std::nullopt;
  return fmt::format("element {} is {:g}, and not {:g}", wrong / size_of(dtype),
                     Scalar::load(dtype, &found[wrong]).real(), Scalar::load(dtype, &expected[wrong]).real());
}

}  // namespace

Trial::Trial(hal::Device& device, const Workload& workload, std::span<const DraftStep> alike, uint64_t scratch_bytes)
    : device_(device),
      workload_(workload),
      step_(*alike[0].step),
      written_(step_.writes()),
      tolerance_(tolerance_of(workload.plan, step_)) {
  if (scratch_bytes > 0) tensors_[plan::kScratch] = {allocate(scratch_bytes)};
  const std::vector<plan::Launch>& launches = alike[0].kernel->launches;
  const auto weight = [&](TensorId tensor) {
    return tensor < workload.weights.size() ? workload.weights[tensor] : hal::BufferRange();
  };
  for (size_t launch = 0; launch < launches.size(); ++launch) {
    for (size_t binding = 0; binding < launches[launch].bindings.size(); ++binding) {
      const TensorId own = launches[launch].bindings[binding];
      if (!weight(own).buffer || tensors_.contains(own)) continue;
      for (const DraftStep& other : alike) {
        const hal::BufferRange theirs = weight(other.kernel->launches[launch].bindings[binding]);
        tensors_[own].push_back(theirs.size == weight(own).size ? theirs : weight(own));
      }
    }
  }
}

hal::BufferRange Trial::allocate(uint64_t bytes) {
  const uint64_t size = round_up(bytes, plan::kBindingUnit);
  return {device_.allocate(size, hal::Memory::kDevice), 0, size};
}

// An anchor's operands have both signs, so that a term that is lost shows in the sum. Other floats are positive, which
// suits roots and logarithms. Wide integers are 1, which suits indices and masks.
hal::BufferRange Trial::make_input(TensorId tensor) {
  const DType dtype = workload_.plan.tensors[tensor].dtype;
  const hal::BufferRange range = allocate(plan::reserved_bytes(workload_.plan.tensors[tensor], workload_.capacity));
  if (tensor == plan::Plan::kSymbols) {
    device_.write(range, std::as_bytes(workload_.symbols));
    return range;
  }
  const bool is_operand = step_.anchor && std::ranges::count(step_.anchor->operands, tensor, &plan::Access::tensor) > 0;
  std::minstd_rand random(tensor);
  std::uniform_real_distribution<double> real(is_operand ? -1 : 0.25, 1);
  staging_.resize(range.size);
  const size_t pattern = std::min(staging_.size(), kPatternLength * size_of(dtype));
  for (size_t at = 0; at < pattern; at += size_of(dtype)) {
    const bool is_byte = is_integer(dtype) && size_of(dtype) == 1;
    const Scalar value = is_float(dtype) ? Scalar::of_real(dtype, real(random))
                                         : Scalar::of_integer(dtype, is_byte ? static_cast<int64_t>(random()) : 1);
    value.store(&staging_[at]);
  }
  for (size_t at = pattern; at < staging_.size(); at += pattern)
    std::memcpy(&staging_[at], staging_.data(), std::min(pattern, staging_.size() - at));
  device_.write(range, staging_);
  return range;
}

hal::BufferRange Trial::find(TensorId tensor, size_t turn) {
  std::vector<hal::BufferRange>& places = tensors_[tensor];
  if (places.empty())
    places.push_back(workload_.weights[tensor].buffer ? workload_.weights[tensor] : make_input(tensor));
  return places[turn % places.size()];
}

double Trial::run(const BuiltKernel& kernel) {
  std::vector<hal::Task> tasks;
  tasks.reserve(kernel.launches.size());
  for (const BuiltLaunch& launch : kernel.launches) {
    tasks.push_back({launch.bind(device_.target(), [&](TensorId tensor) { return find(tensor, 0); }),
                     plan::estimate_operations(step_, launch.bindings, workload_.capacity)});
  }
  const std::vector<double> seconds = hal::time_tasks(device_, tasks);
  return std::accumulate(seconds.begin(), seconds.end(), 0.0);
}

std::shared_ptr<hal::CommandList> Trial::repeat(const BuiltKernel& kernel, size_t count) {
  std::vector<hal::Command> commands;
  for (size_t turn = 0; turn < count; ++turn) {
    for (const BuiltLaunch& launch : kernel.launches) {
      if (!commands.empty()) commands.emplace_back(hal::Barrier{});
      commands.emplace_back(launch.bind(device_.target(), [&](TensorId tensor) { return find(tensor, turn); }));
    }
  }
  return device_.record(std::move(commands));
}

std::optional<std::string> Trial::check(const BuiltKernel& kernel) {
  for (const TensorId tensor : written_) {
    const hal::BufferRange range = find(tensor, 0);
    staging_.resize(range.size);
    std::memset(staging_.data(), static_cast<int>(kPoison), staging_.size());
    device_.write(range, staging_);
  }
  run(kernel);
  for (const TensorId tensor : written_) {
    const hal::BufferRange range = find(tensor, 0);
    staging_.resize(range.size);
    device_.read(range, staging_);
    const std::vector<std::byte>& expected = expected_.try_emplace(tensor, staging_).first->second;
    if (auto difference = compare(workload_.plan.tensors[tensor].dtype, staging_, expected, tolerance_))
      return difference;
  }
  return std::nullopt;
}

}  // namespace pumice::compile
