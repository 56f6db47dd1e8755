// The CPU back end: it gives each step a host kernel.
//
// Making a routine takes microseconds, so a kernel makes one for the very sizes that it meets, and keeps it until they
// change. Nothing else in this layer has to reason about symbols.
//
// The steps of repeated layers share a kernel. Its routine is then made once for new sizes, and stays in the
// processor's caches, from which the weights of a language model would drive hundreds of routines with each token.
#include "cpu/backend.hpp"

#include <deque>
#include <mutex>

#include "base/visit.hpp"
#include "cpu/anchors/anchors.hpp"
#include "cpu/body/sweep.hpp"
#include "cpu/guards.hpp"
#include "cpu/standalone.hpp"
#include "cpu/twins.hpp"
#include "cpu/weights.hpp"

namespace pumice::cpu {
namespace {

/// Null if there is nothing to do.
std::unique_ptr<Routine> make_routine(const plan::Step& step, Specializer& specializer) {
  const bool needs_columns = std::ranges::none_of(step.stores, &plan::Store::once_per_row) || step.anchor;
  if (specializer.value(step.rows) <= 0 || (needs_columns && specializer.value(step.columns) <= 0)) return nullptr;
  if (const std::optional<plan::Standalone>& standalone = step.standalone) {
    return match(
        standalone->op, [&](const op::Concat&) { return make_concat(step, specializer); },
        [&](const op::Suppress&) { return make_suppression(*standalone, specializer); },
        [&](const op::Forest&) { return make_forest(*standalone, specializer); },
        [&](const op::Recurrence&) { return make_recurrence(*standalone, specializer); },
        [&](const auto&) { return make_ordering(*standalone, specializer); });
  }
  if (!step.anchor) return make_sweep(step, specializer);
  return match(
      step.anchor->op, [&](const op::MatMul&) { return make_matmul(step, specializer); },
      [&](const op::Convolution&) { return make_convolution(step, specializer); },
      [&](const op::Pool&) { return make_sliding_window(step, specializer); },
      [&](const op::Attention&) { return make_attention(step, specializer); },
      [&](const op::AttentionMatMul&) { return make_attention_matmul(step, specializer); });
}

std::vector<plan::TensorId> bound_tensors(const plan::Step& step) {
  std::vector<plan::TensorId> bound = {plan::Plan::kSymbols};
  for (const std::vector<plan::TensorId>& tensors : {step.reads(), step.writes()})
    std::ranges::copy_if(tensors, std::back_inserter(bound),
                         [](plan::TensorId id) { return id != plan::Plan::kSymbols; });
  return bound;
}

class StepKernel {
 public:
  StepKernel(const plan::Plan& plan, const BoundStep& bound, size_t symbol_count, const Target& target)
      : plan_(plan),
        step_(bound.step),
        symbol_count_(symbol_count),
        simd_(simd_for(target.instruction_set)),
        threads_(target.cores),
        bound_(bound.tensors.begin(), bound.tensors.end()) {}

  bool serves(const plan::Plan& plan, const BoundStep& other, size_t symbol_count) const {
    return &plan == &plan_ && symbol_count == symbol_count_ && are_twins(plan, {step_, bound_}, other);
  }

  void run(Bindings bindings, ThreadPool& threads) {
    const std::shared_ptr<const SizedRoutine> chosen =
        specialize({reinterpret_cast<const int64_t*>(bindings[0]), symbol_count_});
    if (chosen->routine) chosen->routine->run(bindings, threads);
  }

 private:
  struct SizedRoutine {
    std::unique_ptr<Routine> routine;
    Assumptions assumptions;
  };

  std::shared_ptr<const SizedRoutine> specialize(std::span<const int64_t> symbols) {
    // It never waits for the lock, whose holder a forked child may have lost.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    const auto holds = [&](const auto& assumption) { return assumption.first.evaluate(symbols) == assumption.second; };
    if (lock && latest_ && std::ranges::all_of(latest_->assumptions, holds)) return latest_;

    Specializer specializer(plan_, bound_, symbols, simd_, threads_);
    auto fresh = std::make_shared<SizedRoutine>();
    fresh->routine = make_routine(step_, specializer);
    fresh->assumptions = specializer.assumptions();
    if (lock) latest_ = fresh;
    return fresh;
  }

  const plan::Plan& plan_;
  const plan::Step& step_;
  size_t symbol_count_;
  const Simd& simd_;
  int threads_;
  std::vector<plan::TensorId> bound_;
  std::mutex mutex_;
  std::shared_ptr<const SizedRoutine> latest_;
};

class CpuBackend final : public plan::Backend {
 public:
  explicit CpuBackend(const Target& target) : target_(target) {}

  void pack_weights(plan::Plan& plan) const override { cpu::pack_weights(plan, target_); }

  plan::Kernel compile(const plan::Plan& plan, const plan::Step& step, plan::Capacity capacity,
                       plan::Variant /*variant*/) const override {
    if (step.rows == 0 || step.writes().empty()) return {};
    const std::vector<plan::TensorId> bound = bound_tensors(step);
    const std::shared_ptr<StepKernel> kernel = find_or_make(plan, {step, bound}, capacity.size());
    const HostKernel code = [kernel](Bindings bindings, ThreadPool& threads) { kernel->run(bindings, threads); };
    plan::Kernel compiled{.launches = {{.program = {step.name, code}, .bindings = bound}}};
    if (target_.is_checked) return with_guards(plan, step, capacity, std::move(compiled));
    return compiled;
  }

 private:
  std::shared_ptr<StepKernel> find_or_make(const plan::Plan& plan, const BoundStep& step, size_t symbol_count) const {
    constexpr size_t kMostRecent = 64;  // more than a layer has
    const std::scoped_lock lock(mutex_);
    for (const std::weak_ptr<StepKernel>& recent : recent_) {
      std::shared_ptr<StepKernel> known = recent.lock();
      if (known && known->serves(plan, step, symbol_count)) return known;
    }
    auto kernel = std::make_shared<StepKernel>(plan, step, symbol_count, target_);
    recent_.emplace_front(kernel);
    if (recent_.size() > kMostRecent) recent_.pop_back();
    return kernel;
  }

  Target target_;
  mutable std::mutex mutex_;
  mutable std::deque<std::weak_ptr<StepKernel>> recent_;
};

}  // namespace

std::unique_ptr<plan::Backend> create_backend(const Target& target) { return std::make_unique<CpuBackend>(target); }

}  // namespace pumice::cpu
