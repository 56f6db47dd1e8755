// What `pumice.ort` needs of a model that was loaded from an ONNX file.
#include "model/onnx_files.hpp"

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/onnx/import.hpp"
#include "graph/fixed_inputs.hpp"
#include "model/loaded_model.hpp"

namespace pumice::model {

std::string onnx_description_of(const Model& model) {
  std::map<std::string, Literal> weights;
  return onnx::description_of(without_fixed_inputs(loaded(model).function().source, weights));
}

Model with_initializers_as_inputs(const Model& model, const std::set<std::string>& names) {
  const Activity activity({.what = "compiling a model"});
  Bundle bundle = loaded(model).bundle();
  std::shared_ptr<const Source>& source = bundle.functions[0].source;
  std::map<std::string, Literal> weights;
  const formats::Storage* storage = onnx::storage_of(without_fixed_inputs(*source, weights));
  require<InputError>(storage != nullptr, "only a model in ONNX's form has initializers");

  std::set<std::string> inputs = names;
  for (const auto& [name, value] : weights) inputs.insert(name);
  for (const std::string& name : names) weights.erase(name);
  bundle.files.while_unchanged([&] { source = with_fixed_inputs(onnx::open(*storage, inputs), weights); });
  const LoadOptions options{.device = model.device(), .precision = loaded(model).functions().precision};
  return Model(LoadedModel::load(std::move(bundle), options));
}

}  // namespace pumice::model
