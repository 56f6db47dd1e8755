// The public face of loading and running models.
#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/files.hpp"
#include "execute/profiler.hpp"
#include "formats/open.hpp"
#include "model/assembly.hpp"
#include "model/loaded_model.hpp"
#include "model/saving.hpp"

namespace pumice {
namespace {

// Marks a model as in use until the end of the expression that calls it.
class InUse {
 public:
  explicit InUse(model::LoadedModel& model) : model_(model), use_(model.use()) {}
  model::LoadedModel* operator->() const { return &model_; }

 private:
  model::LoadedModel& model_;
  ForkCheck::Use use_;
};

}  // namespace

const Array& Outputs::at(std::string_view name) const {
  const auto output = std::ranges::find(outputs_, name, &Output::name);
  if (output == outputs_.end())
    fail<InputError>("the model has no output named {:?}; it gives {}", name, model::quoted_names(outputs_));
  return output->value;
}

Device Model::device() const { return impl_->device(); }
const std::vector<TensorInfo>& Model::inputs() const { return impl_->interface().inputs; }
const std::vector<TensorInfo>& Model::outputs() const { return impl_->interface().outputs; }
const std::vector<TensorInfo>& Model::states() const { return impl_->states(); }
ModelStats Model::stats() const { return InUse(*impl_)->stats(); }
const std::string& model::nesting_of(const Model& model) { return loaded(model).nesting(); }
Model Model::function(std::string_view name) const { return Model(impl_->with_function(name)); }

std::vector<std::string> Model::functions() const {
  std::vector<std::string> names;
  for (const Bundle::Function& function : impl_->bundle().functions) names.push_back(function.name);
  return names;
}

Outputs Model::run(const std::vector<Input>& inputs, const std::stop_token& stop) const {
  const Activity activity({.what = "running a model", .stop = stop});
  check_cancelled();
  return InUse(*impl_)->run(inputs, execute::Destination::kHost);
}

Outputs Model::operator()(const std::vector<Input>& inputs) const {
  const Activity activity({.what = "running a model"});
  return InUse(*impl_)->run(inputs, execute::Destination::kDevice);
}

Outputs model::start_mapped(const Model& model, const std::vector<Input>& inputs) {
  const Activity activity({.what = "running a model"});
  return InUse(loaded(model))->run(inputs, execute::Destination::kMapped);
}

Outputs model::start_updating(const Model& model, const std::vector<Input>& inputs, Profile* profile) {
  const Activity activity({.what = "running a model"});
  const InUse used(loaded(model));
  if (profile == nullptr) return used->run(inputs, execute::Destination::kUpdate);
  execute::Profiler profiler(model.device().info(), used->function().source.node_types());
  profiler.begin_run();
  Outputs outputs = used->run(inputs, execute::Destination::kUpdate, &profiler);
  *profile = std::move(profiler).finish();
  return outputs;
}

Profile Model::profile(const std::vector<Input>& inputs, int runs, const std::stop_token& stop) const {
  const Activity activity({.what = "profiling a model", .stop = stop});
  return InUse(*impl_)->profile(inputs, runs);
}

std::vector<TunedStep> Model::tuning() const { return InUse(*impl_)->tuning(); }

Array Model::state(std::string_view name) const { return InUse(*impl_)->read_state(name); }

void Model::set_state(std::string_view name, const std::variant<HostView, Array>& value) const {
  InUse(*impl_)->write_state(name, value);
}

void Model::reset_state(std::optional<std::string_view> name) const { InUse(*impl_)->reset_state(name); }

Model Model::clone() const { return Model(InUse(*impl_)->clone()); }

Model load(const std::filesystem::path& path, const LoadOptions& options) {
  const std::string name = os::to_text(path);
  const Activity activity({.what = "loading", .subject = name, .stop = options.stop});
  return Model(model::LoadedModel::load(formats::open_model(path, options), options));
}

Model load(std::span<const std::byte> bytes, const LoadOptions& options) {
  const Activity activity({.what = "loading a model", .stop = options.stop});
  return Model(model::LoadedModel::load(formats::open_model(formats::Storage(bytes), options), options));
}

Model model::load_in_place(std::span<const std::byte> bytes, const LoadOptions& options) {
  const Activity activity({.what = "loading a model", .stop = options.stop});
  const formats::Storage storage(formats::SharedBytes{bytes, nullptr});
  return Model(LoadedModel::load(formats::open_model(storage, options), options));
}

Model model::assemble(std::vector<Bundle::Function> functions, const std::vector<Input>& variables,
                      const LoadOptions& options) {
  const Activity activity({.what = "compiling a model", .stop = options.stop});
  Bundle bundle{std::move(functions)};
  for (const auto& [name, value, donate] : variables) bundle.variables.push_back({name, to_literal(value)});
  return Model(LoadedModel::load(std::move(bundle), options));
}

}  // namespace pumice
