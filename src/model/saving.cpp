// Turning a loaded model into a module file: which calls it keeps graphs for, and what it keeps of state and tuning.
#include "model/saving.hpp"

#include <algorithm>
#include <set>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/replace_file.hpp"
#include "execute/cpu_evaluator.hpp"
#include "formats/module/module_file.hpp"
#include "model/loaded_model.hpp"

namespace pumice {
namespace model {
namespace {

using module_file::Coverage;

// Each costs up to two more imports and graphs.
constexpr size_t kMaxSpecialDimensions = 8;

// As the cache tries them: with one symbol for each name, and with one for each axis, as a name may stand for two
// sizes.
Coverage::Calls spellings_of(std::span<const TensorInfo> inputs) {
  return {declared_arguments(inputs, {}, true), declared_arguments(inputs, {}, false)};
}

// Axes with no name count as one dimension if they are at the same place in tensors of one rank, as a cache's layers
// are.
std::optional<std::string> open_dimension(const std::vector<Dimension>& shape, size_t axis) {
  if (std::holds_alternative<int64_t>(shape[axis])) return std::nullopt;
  const auto* name = std::get_if<std::string>(&shape[axis]);
  return name ? *name : fmt::format("axis {} of {}", axis, shape.size());
}

std::vector<TensorInfo> with_size(std::vector<TensorInfo> inputs, const std::string& dimension, int64_t size) {
  for (TensorInfo& input : inputs) {
    for (size_t axis = 0; axis < input.shape->size(); ++axis) {
      if (open_dimension(*input.shape, axis) == dimension) (*input.shape)[axis] = size;
    }
  }
  return inputs;
}

// A front end builds another graph where a size is 0, which no symbol stands for, and may where it is 1 and broadcasts.
Coverage coverage_of(const LoadedFunction& function) {
  const Interface& interface = function.interface;
  Coverage coverage;
  for (size_t output = 0; output < function.source.outputs().size(); ++output) {
    if (std::ranges::count(interface.results, output) > 0) coverage.outputs.push_back(output);
  }
  const std::vector<TensorInfo>& inputs = interface.parameters;
  if (!std::ranges::all_of(inputs, [](const TensorInfo& input) { return input.shape.has_value(); })) return coverage;

  coverage.general = spellings_of(inputs);
  coverage.special.push_back(spellings_of(interface.parameters_at_first()));
  std::set<std::string> dimensions;
  for (const TensorInfo& input : inputs) {
    for (size_t axis = 0; axis < input.shape->size() && dimensions.size() < kMaxSpecialDimensions; ++axis) {
      const std::optional<std::string> dimension = open_dimension(*input.shape, axis);
      if (!dimension || !dimensions.insert(*dimension).second) continue;
      coverage.special.push_back(spellings_of(with_size(inputs, *dimension, 0)));
      coverage.if_guarded.push_back(spellings_of(with_size(inputs, *dimension, 1)));
    }
  }
  const auto is_by_type = [](const Argument& argument) { return !argument.value && !argument.sizes; };
  for (const auto& compiled : function.cache.kept()) {
    if (std::ranges::all_of(compiled->arguments, is_by_type)) coverage.exact.push_back(compiled->arguments);
  }
  return coverage;
}

module_file::Image image_of(LoadedModel& model, bool current_state, module_file::Form form) {
  const ForkCheck::Use use = model.use();
  Bundle bundle = model.bundle();
  bundle.saved.snapshot = model.changed_states(current_state ? model.states().size() : bundle.variables.size());
  // The other states go on starting as they did in the module that this model came from.
  for (const Variable& start : model.bundle().saved.snapshot) {
    if (!current_state && std::ranges::count(bundle.variables, start.name, &Variable::name) == 0)
      bundle.saved.snapshot.push_back(start);
  }

  if (TuningHints hints = model.functions().compiler.tuner().hints(); !hints.winners.empty()) {
    std::erase_if(bundle.saved.tuning, [&](const TuningHints& old) { return old.device == hints.device; });
    bundle.saved.tuning.push_back(std::move(hints));
  }
  std::vector<Coverage> coverages;
  for (const LoadedFunction& function : model.functions().loaded) coverages.push_back(coverage_of(function));
  return module_file::write(bundle, coverages, form, execute::CpuEvaluator());
}

std::vector<std::span<const std::byte>> parts_of(const module_file::Image& image) {
  std::vector<std::span<const std::byte>> parts;
  for (const formats::SharedBytes& part : image) parts.push_back(part.bytes);
  return parts;
}

}  // namespace

Pickle pickle(const Model& model) {
  const Activity activity({.what = "pickling a model"});
  const SourceFiles& files = loaded(model).bundle().files;
  module_file::Image image =
      files.while_unchanged([&] { return image_of(loaded(model), true, module_file::Form::kOnnx); });
  Pickle pickled{.precision = loaded(model).functions().precision};
  for (const formats::SharedBytes& part : image) pickled.size += part.bytes.size();
  pickled.copy_to = [files, image = std::move(image)](std::byte* next) {
    files.while_unchanged([&] {
      for (const formats::SharedBytes& part : image) next = std::ranges::copy(part.bytes, next).out;
    });
  };
  for (const LoadedFunction& function : loaded(model).functions().loaded)
    pickled.max_dims.insert(function.interface.max_dims.begin(), function.interface.max_dims.end());
  return pickled;
}

}  // namespace model

void Model::save(const std::filesystem::path& path, const SaveOptions& options) const {
  const std::string name = path.string();
  const Activity activity({.what = "saving", .subject = name, .stop = options.stop});
  const SourceFiles& files = impl_->bundle().files;
  files.while_unchanged([&] {
    const module_file::Image image = model::image_of(*impl_, options.current_state, module_file::Form::kGraphs);
    replace_file(path, model::parts_of(image), [&] { files.require_unchanged(); });
  });
}

}  // namespace pumice
