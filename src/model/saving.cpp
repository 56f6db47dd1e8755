// Turning a loaded model into a module file: what it keeps of its signature, its state and its tuning.
#include "model/saving.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/files.hpp"
#include "base/replace_file.hpp"
#include "execute/cpu_evaluator.hpp"
#include "formats/module/module_file.hpp"
#include "model/loaded_model.hpp"

namespace pumice {
namespace model {
namespace {

module_file::Signature signature_of(const LoadedFunction& function) {
  module_file::Signature signature{.inputs = function.interface.declared_parameters};
  for (size_t output = 0; output < function.source.outputs().size(); ++output) {
    if (std::ranges::count(function.interface.results, output) > 0) signature.outputs.push_back(output);
  }
  return signature;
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
  std::vector<module_file::Signature> signatures;
  for (const LoadedFunction& function : model.functions().loaded) signatures.push_back(signature_of(function));
  return module_file::write(bundle, signatures, form, execute::CpuEvaluator());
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
  const std::string name = os::to_text(path);
  const Activity activity({.what = "saving", .subject = name, .stop = options.stop});
  const SourceFiles& files = impl_->bundle().files;
  files.while_unchanged([&] {
    const module_file::Image image = model::image_of(*impl_, options.current_state, module_file::Form::kGraphs);
    replace_file(path, model::parts_of(image), [&] { files.require_unchanged(); });
  });
}

}  // namespace pumice
