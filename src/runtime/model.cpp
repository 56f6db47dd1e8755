// The public face of loading and running models.
#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/open.hpp"
#include "runtime/assembly.hpp"
#include "runtime/loaded_model.hpp"
#include "runtime/saving.hpp"

namespace pumice {
namespace {

// Marks a model as in use until the end of the expression that calls it.
class InUse {
 public:
  explicit InUse(runtime::LoadedModel& model) : model_(model), use_(model.use()) {}
  runtime::LoadedModel* operator->() const { return &model_; }

 private:
  runtime::LoadedModel& model_;
  ForkCheck::Use use_;
};

}  // namespace

const Array& Outputs::at(std::string_view name) const {
  const auto output = std::ranges::find(outputs_, name, &Output::name);
  if (output == outputs_.end())
    fail<InputError>("the model has no output named {:?}; it gives {}", name, runtime::quoted_names(outputs_));
  return output->value;
}

Device Model::device() const { return model_->device(); }
const std::vector<TensorInfo>& Model::inputs() const { return model_->interface().inputs; }
const std::vector<TensorInfo>& Model::outputs() const { return model_->interface().outputs; }
const std::vector<TensorInfo>& Model::states() const { return model_->states(); }
ModelStats Model::stats() const { return InUse(*model_)->stats(); }
std::string Model::dump() const { return InUse(*model_)->dump(); }
std::string Model::mlir(const std::vector<std::vector<int64_t>>& shapes) const { return InUse(*model_)->mlir(shapes); }
const std::string& Model::nesting() const { return model_->nesting(); }
Model Model::function(std::string_view name) const { return Model(model_->function(name)); }

std::vector<std::string> Model::functions() const {
  std::vector<std::string> names;
  for (const Bundle::Function& function : model_->bundle().functions) names.push_back(function.name);
  return names;
}

Outputs Model::run(const std::vector<Input>& inputs, const std::stop_token& stop) const {
  const Activity activity({.what = "running a model", .stop = stop});
  check_cancelled();
  return InUse(*model_)->run(inputs, runtime::Destination::kHost);
}

Outputs Model::operator()(const std::vector<Input>& inputs) const {
  const Activity activity({.what = "running a model"});
  return InUse(*model_)->run(inputs, runtime::Destination::kDevice);
}

Outputs runtime::start_on_loan(const Model& model, const std::vector<Input>& inputs) {
  const Activity activity({.what = "running a model"});
  return InUse(model.loaded())->run(inputs, Destination::kOnLoan);
}

Profile Model::profile(const std::vector<Input>& inputs, int runs, const std::stop_token& stop) const {
  const Activity activity({.what = "profiling a model", .stop = stop});
  return InUse(*model_)->profile(inputs, runs);
}

std::vector<TunedStep> Model::tuning() const { return InUse(*model_)->tuning(); }

Array Model::state(std::string_view name) const { return InUse(*model_)->read_state(name); }

void Model::set_state(std::string_view name, const std::variant<HostView, Array>& value) const {
  InUse(*model_)->write_state(name, value);
}

void Model::reset_state(std::optional<std::string_view> name) const { InUse(*model_)->reset_state(name); }

Model Model::clone() const { return Model(InUse(*model_)->clone()); }

Model load(const std::filesystem::path& path, const LoadOptions& options) {
  const std::string name = path.string();
  const Activity activity({.what = "loading", .subject = name, .stop = options.stop});
  return Model(runtime::LoadedModel::load(formats::open_model(formats::Storage(path)), options));
}

Model load(std::span<const std::byte> bytes, const LoadOptions& options) {
  const Activity activity({.what = "loading a model", .stop = options.stop});
  return Model(runtime::LoadedModel::load(formats::open_model(formats::Storage(bytes)), options));
}

Model runtime::load_in_place(std::span<const std::byte> bytes, const LoadOptions& options) {
  const Activity activity({.what = "loading a model", .stop = options.stop});
  return Model(LoadedModel::load(formats::open_model(formats::Storage(formats::SharedBytes{bytes, nullptr})), options));
}

Model runtime::assemble(std::vector<Bundle::Function> functions, const std::vector<Input>& variables,
                        const LoadOptions& options) {
  const Activity activity({.what = "compiling a model", .stop = options.stop});
  Bundle bundle{std::move(functions)};
  for (const auto& [name, value] : variables) bundle.variables.push_back({name, to_literal(value)});
  return Model(LoadedModel::load(std::move(bundle), options));
}

}  // namespace pumice
