// The one answer to "which compilation serves this call?"
#include "model/specialization_cache.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "base/timed_phase.hpp"
#include "execute/cpu_evaluator.hpp"

namespace pumice::model {
namespace {

constexpr size_t kMaxSpecializations = 32;

// Exact sizes and values give the fastest graph, but a model that keeps needing new ones spends its time compiling.
// After the first of these counts, it reads the sizes that it computes from them. After the second, it runs as its
// script.
constexpr uint64_t kCompilationsBeforeReading = 4;
constexpr uint64_t kCompilationsBeforeScript = 16;

void select_results(Function& function, const Interface& interface) {
  std::vector<std::string> names = std::exchange(function.result_names, {});
  std::vector<Ref> results = std::exchange(function.body.results, {});
  names.insert(names.end(), function.parameter_names.begin(), function.parameter_names.end());
  for (uint32_t parameter = 0; parameter < function.body.parameter_count; ++parameter)
    results.push_back({parameter, 0});
  for (const size_t index : interface.results) {
    function.result_names.push_back(names[index]);
    function.body.results.push_back(results[index]);
  }
  for (const auto [parameter, result] : interface.feedback) {
    const TensorType& before = function.body.parameter_type(parameter);
    const TensorType& after = function.body.type(function.body.results[result]);
    const bool is_left_alone = element_count(after.shape) == 0;
    require<InputError>(is_left_alone || (before.dtype == after.dtype && before.rank() == after.rank()),
                        "the output {:?} is {}, and so cannot be the state {:?}, which is {}",
                        function.result_names[result], after, function.parameter_names[parameter], before);
  }
}

}  // namespace

SpecializationCache::SpecializationCache(const Source& source, const Interface* interface, compile::Compiler& compiler,
                                         Precision precision)
    : source_(source),
      interface_(interface),
      compiler_(compiler),
      precision_(precision),
      generalizer_(interface ? std::span(interface->parameters) : std::span<const TensorInfo>(), source.size_policy()),
      reading_(interface ? Reading::kComputed : Reading::kNone),
      specializations_(kMaxSpecializations),
      values_needed_(generalizer_.values_needed()) {}

std::vector<std::shared_ptr<const Specialization>> SpecializationCache::compile_ahead() {
  const std::vector<TensorInfo>& parameters = interface_->parameters;
  const SizePolicy& policy = generalizer_.policy();
  if (policy.starts_exact ||
      !std::ranges::all_of(parameters, [](const auto& input) { return input.shape.has_value(); }))
    return {};
  const std::scoped_lock compiling(compile_mutex_);
  const std::vector<Argument> arguments = declared_arguments(parameters, policy, true);
  std::vector<std::shared_ptr<const Specialization>> compiled;
  try {
    compiled.push_back(try_to_compile(arguments));
  } catch (const ModelError&) {
    if (count_symbols(arguments) == 0) throw;
    compiled.push_back(try_to_compile(declared_arguments(parameters, policy, false)));  // one name for two sizes
  }

  // The first call of a model with a cache finds that empty, which no symbol stands for.
  const std::vector<Argument> first = declared_arguments(interface_->parameters_at_first(), policy, true);
  if (compiled[0] && !interface_->max_dims.empty() && first != arguments) {
    try {
      compiled.push_back(try_to_compile(first));
    } catch (const ModelError& error) {
      log_message(LogLevel::kDebug, fmt::format("the state must be set before the first call: {}", error.what()));
    }
  }
  std::erase(compiled, nullptr);
  return compiled;
}

SpecializationCache::Binding SpecializationCache::find_or_compile(std::span<CallInput> inputs,
                                                                  const std::function<Literal(size_t)>& read) {
  if (std::optional<Binding> binding = find(inputs, read)) return std::move(*binding);
  const std::scoped_lock compiling(compile_mutex_);
  for (bool exact = false;;) {
    if (std::optional<Binding> binding = find(inputs, read)) return std::move(*binding);
    escalate_if_thrashing();
    const std::vector<Argument> arguments = generalizer_.arguments_for(inputs, exact);
    if (std::ranges::any_of(kept(), [&](const auto& known) { return known->arguments == arguments; })) {
      // So this call breaks one of its guards.
      ensure(!std::exchange(exact, true), "a model that was compiled for exact sizes refuses them");
      continue;
    }
    try {
      if (try_to_compile(arguments)) generalizer_.remember(inputs);
    } catch (const SourceChanged&) {
      throw;
    } catch (const ModelError&) {
      if (count_symbols(arguments) == 0) throw;
      exact = true;  // which settles it, and puts numbers in the message
    }
  }
}

std::optional<SpecializationCache::Binding> SpecializationCache::find(std::span<CallInput> inputs,
                                                                      const std::function<Literal(size_t)>& read) {
  std::unique_lock lock(mutex_);
  for (size_t next = 0; next < values_needed_.size();) {  // the list may grow while we wait for a device
    const int input = values_needed_[next++];
    if (inputs[input].value) continue;
    lock.unlock();
    inputs[input].value = read(input);
    lock.lock();
  }
  std::optional<std::vector<int64_t>> symbols;
  const auto* found =
      specializations_.find([&](const auto& known) { return (symbols = known->bind(inputs)).has_value(); });
  if (!found || !symbols) return std::nullopt;
  return Binding{*found, std::move(*symbols)};
}

void SpecializationCache::escalate_if_thrashing() {
  const NeedsSpecialization& needs = generalizer_.needs();
  // State would no longer be updated in place, which costs more than compiling does.
  if (!interface_ || !interface_->feedback.empty() || (!needs.static_sizes && needs.values_of.empty())) return;
  if (needs.sizes_suffice && reading_ != Reading::kAll && compilations_ >= kCompilationsBeforeReading) {
    reading_ = Reading::kAll;
    generalizer_.forget_needs();
  } else if (compilations_ >= kCompilationsBeforeScript && source_.has_script()) {
    throw NeedsHost{};
  }
}

void SpecializationCache::stop_guessing_at_data() {
  const std::scoped_lock compiling(compile_mutex_);
  if (!guesses_at_data()) return;
  clear();
  guessing_ = Guessing::kCallSizes;
}

Function SpecializationCache::import_for(std::span<const Argument> arguments, Reading reading) const {
  check_cancelled();
  const TimedPhase phase("importing");
  Function function = import(source_, arguments, execute::CpuEvaluator(), reading, guessing_);
  if (interface_) select_results(function, *interface_);
  return function;
}

std::shared_ptr<const Specialization> SpecializationCache::try_to_compile(std::vector<Argument> arguments) {
  compile::Options options{.precision = precision_, .returns_constants = interface_ == nullptr};
  if (interface_) std::tie(options.limits, options.feedback) = std::pair(limits_of(arguments), interface_->feedback);
  std::vector<std::shared_ptr<compile::CompiledGraph>> graphs;
  try {
    graphs = compiler_.files().while_unchanged([&] {
      return compile::run_pipeline(import_for(arguments, reading_), compiler_, execute::CpuEvaluator(), options);
    });
  } catch (const NeedsSpecialization& needs) {
    if (!generalizer_.learn(needs, arguments)) throw NeedsHost{};  // a size that data decides is in its way
    const std::scoped_lock lock(mutex_);
    // This list only grows, since compilations that are kept may still need what the generalizer has forgotten.
    std::ranges::copy_if(generalizer_.values_needed(), std::back_inserter(values_needed_),
                         [&](int input) { return std::ranges::count(values_needed_, input) == 0; });
    return nullptr;
  }
  const auto compiled = std::make_shared<const Specialization>(std::move(arguments), graphs);
  const std::scoped_lock lock(mutex_);
  if (!graphs[0]->plan.outputs.empty() || interface_) ++compilations_;
  return specializations_.insert(compiled);
}

std::vector<int64_t> SpecializationCache::limits_of(std::span<const Argument> arguments) const {
  std::vector<int64_t> limits(count_symbols(arguments));
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<std::vector<Dimension>>& declared = interface_->parameters[i].shape;
    for (size_t axis = 0; declared && axis < declared->size(); ++axis) {
      const auto* name = std::get_if<std::string>(&(*declared)[axis]);
      if (!name || !interface_->max_dims.contains(*name)) continue;
      for_each_symbol(arguments[i].type.shape[axis],
                      [&](int symbol) { limits[symbol] = interface_->max_dims.at(*name); });
    }
  }
  return limits;
}

std::vector<std::shared_ptr<const Specialization>> SpecializationCache::kept() const {
  const std::scoped_lock lock(mutex_);
  return {specializations_.begin(), specializations_.end()};
}

void SpecializationCache::count(ModelStats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.specializations += compilations_;
  for (const auto& compiled : specializations_) {
    for (const auto& subgraph : compiled->subgraphs) stats.recordings += subgraph->recordings_made();
  }
}

void SpecializationCache::clear() {
  const std::scoped_lock lock(mutex_);
  specializations_.clear();
}

}  // namespace pumice::model
