// The C interface's models, and the options of loading them.
#include <algorithm>

#include "base/files.hpp"
#include "capi/handles.hpp"
#include "model/saving.hpp"

namespace pumice::capi {
namespace {

/// Tensors as C reads them. Their names must outlive it.
class Declarations {
 public:
  explicit Declarations(const std::vector<TensorInfo>& tensors) : shapes_(tensors.size()), names_(tensors.size()) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [name, dtype, shape, labels] = tensors[i];
      for (size_t axis = 0; shape && axis < shape->size(); ++axis) {
        const Dimension& dimension = (*shape)[axis];
        shapes_[i].push_back(std::holds_alternative<int64_t>(dimension) ? std::get<int64_t>(dimension) : -1);
        const auto* label = std::get_if<std::string>(&dimension);
        names_[i].push_back(label != nullptr ? label->c_str() : nullptr);
      }
      infos_.push_back({name.c_str(), static_cast<pumice_dtype>(dtype),
                        shape ? static_cast<int32_t>(shape->size()) : -1, shapes_[i].data(), names_[i].data()});
    }
  }
  Declarations(const Declarations&) = delete;
  Declarations& operator=(const Declarations&) = delete;

  std::span<const pumice_tensor_info> infos() const { return infos_; }

 private:
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<std::vector<const char*>> names_;
  std::vector<pumice_tensor_info> infos_;
};

std::vector<const char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<const char*> pointers;
  for (const std::string& text : texts) pointers.push_back(text.c_str());
  return pointers;
}

}  // namespace
}  // namespace pumice::capi

using namespace pumice;
using namespace pumice::capi;

// NOLINTBEGIN(readability-identifier-naming): the names are C's
struct pumice_model {
  Model model;
  Declarations inputs{model.inputs()};
  Declarations outputs{model.outputs()};
  Declarations states{model.states()};
  std::vector<std::string> function_names = model.functions();
  std::vector<const char*> functions = pointers_to(function_names);
};
// NOLINTEND(readability-identifier-naming)

namespace {

LoadOptions& settings(pumice_options* options) { return given(options, "options")->options; }
LoadOptions or_defaults(const pumice_options* options) { return options != nullptr ? options->options : LoadOptions(); }
const Model& model_of(const pumice_model* model) { return given(model, "model")->model; }

template <typename Item>
const Item* listed(std::span<const Item> items, size_t* count) {
  if (count != nullptr) *count = items.size();
  return items.data();
}

const pumice_tensor_info* listed(const pumice_model* model, Declarations pumice_model::* list, size_t* count) {
  return listed(model != nullptr ? (model->*list).infos() : std::span<const pumice_tensor_info>(), count);
}

std::variant<HostView, Array> value_of(const pumice_input& input) {
  if (input.array != nullptr) return input.array->array;
  return view_of(input.tensor);
}

// All that can be wrong with the arguments is found before `call`, which may change the model's state.
pumice_status run_with(const pumice_model* model, const pumice_input* inputs, size_t input_count,
                       pumice_array** outputs, size_t output_count, const auto& call) {
  return attempt([&] {
    if (output_count > 0) std::fill_n(given(outputs, "outputs"), output_count, nullptr);
    const std::vector<TensorInfo>& declared = model_of(model).inputs();
    require<InputError>(output_count == model->model.outputs().size(),
                        "there is room for {} outputs, but the model gives {}", output_count,
                        model->model.outputs().size());
    require<InputError>(input_count <= declared.size(), "{} inputs were given, but the model takes {}", input_count,
                        declared.size());
    std::vector<Input> named;
    for (size_t i = 0; i < input_count; ++i) {
      const pumice_input& input = given(inputs, "inputs")[i];
      named.push_back({input.name != nullptr ? input.name : declared[i].name, value_of(input)});
    }
    std::vector<std::unique_ptr<pumice_array>> results;
    for (const Output& output : call(named)) results.push_back(std::make_unique<pumice_array>(output.value));
    for (size_t i = 0; i < output_count; ++i) outputs[i] = results[i].release();
  });
}

}  // namespace

pumice_status pumice_options_create(pumice_options** options) {
  return create(options, [] { return LoadOptions(); });
}

pumice_status pumice_options_set_device(pumice_options* options, const pumice_device* device) {
  return attempt([&] { settings(options).device = given(device, "device")->device; });
}

pumice_status pumice_options_set_precision(pumice_options* options, pumice_precision precision) {
  return attempt([&] {
    constexpr std::array kPrecisions = {Precision::kModel, Precision::kF16, Precision::kF32, Precision::kBF16};
    require<InputError>(precision >= 0 && precision < std::ssize(kPrecisions), "{} is no precision", precision);
    settings(options).precision = kPrecisions[precision];
  });
}

pumice_status pumice_options_set_quantization(pumice_options* options, pumice_quantization quantization) {
  return attempt([&] {
    constexpr std::array kQuantizations = {Quantization::kNone, Quantization::kQ4, Quantization::kQ8};
    require<InputError>(quantization >= 0 && quantization < std::ssize(kQuantizations), "{} is no quantization",
                        quantization);
    settings(options).quantize = kQuantizations[quantization];
  });
}

pumice_status pumice_options_set_dim(pumice_options* options, const char* name, int64_t size) {
  return attempt([&] { settings(options).dims[given(name, "name")] = size; });
}

pumice_status pumice_options_set_max_dim(pumice_options* options, const char* name, int64_t size) {
  return attempt([&] { settings(options).max_dims[given(name, "name")] = size; });
}

pumice_status pumice_options_add_output(pumice_options* options, const char* name) {
  return attempt([&] {
    std::string wanted = given(name, "name");
    auto& outputs = settings(options).outputs;
    (outputs ? *outputs : outputs.emplace()).push_back(std::move(wanted));
  });
}

pumice_status pumice_options_add_state(pumice_options* options, const char* output, const char* input) {
  return attempt([&] { settings(options).state[given(output, "output")] = given(input, "input"); });
}

pumice_status pumice_options_set_token(pumice_options* options, const pumice_token* token) {
  return attempt([&] { settings(options).stop = given(token, "token")->source.get_token(); });
}

void pumice_options_release(pumice_options* options) { release(options); }

pumice_status pumice_model_load(const char* path, const pumice_options* options, pumice_model** model) {
  return create(model, [&] { return load(os::to_path(given(path, "path")), or_defaults(options)); });
}

pumice_status pumice_model_load_bytes(const void* data, size_t size, const pumice_options* options,
                                      pumice_model** model) {
  return create(model, [&] { return load(bytes_at(data, size), or_defaults(options)); });
}

pumice_status pumice_model_load_static(const void* data, size_t size, const pumice_options* options,
                                       pumice_model** model) {
  return create(model, [&] { return model::load_in_place(bytes_at(data, size), or_defaults(options)); });
}

pumice_status pumice_model_save(const pumice_model* model, const char* path, int current_state) {
  return attempt(
      [&] { model_of(model).save(os::to_path(given(path, "path")), {.current_state = current_state != 0}); });
}

pumice_status pumice_model_clone(const pumice_model* model, pumice_model** clone) {
  return create(clone, [&] { return model_of(model).clone(); });
}

pumice_status pumice_model_device(const pumice_model* model, pumice_device** device) {
  return create(device, [&] { return model_of(model).device(); });
}

void pumice_model_release(pumice_model* model) { release(model); }

const pumice_tensor_info* pumice_model_inputs(const pumice_model* model, size_t* count) {
  return listed(model, &pumice_model::inputs, count);
}

const pumice_tensor_info* pumice_model_outputs(const pumice_model* model, size_t* count) {
  return listed(model, &pumice_model::outputs, count);
}

const pumice_tensor_info* pumice_model_states(const pumice_model* model, size_t* count) {
  return listed(model, &pumice_model::states, count);
}

const char* const* pumice_model_functions(const pumice_model* model, size_t* count) {
  using Names = std::span<const char* const>;
  return listed(model != nullptr ? Names(model->functions) : Names(), count);
}

pumice_status pumice_model_function(const pumice_model* model, const char* name, pumice_model** function) {
  return create(function, [&] { return model_of(model).function(given(name, "name")); });
}

pumice_status pumice_model_run(const pumice_model* model, const pumice_input* inputs, size_t input_count,
                               pumice_array** outputs, size_t output_count, const pumice_token* token) {
  return run_with(model, inputs, input_count, outputs, output_count, [&](const std::vector<Input>& named) {
    return model->model.run(named, token != nullptr ? token->source.get_token() : std::stop_token());
  });
}

pumice_status pumice_model_start(const pumice_model* model, const pumice_input* inputs, size_t input_count,
                                 pumice_array** outputs, size_t output_count) {
  return run_with(model, inputs, input_count, outputs, output_count,
                  [&](const std::vector<Input>& named) { return model->model(named); });
}

pumice_status pumice_model_get_state(const pumice_model* model, const char* name, pumice_array** array) {
  return create(array, [&] { return model_of(model).state(given(name, "name")); });
}

pumice_status pumice_model_set_state(const pumice_model* model, const pumice_input* value) {
  return attempt([&] {
    const pumice_input& input = *given(value, "value");
    model_of(model).set_state(given(input.name, "name"), value_of(input));
  });
}

pumice_status pumice_model_reset_state(const pumice_model* model, const char* name) {
  return attempt([&] { name != nullptr ? model_of(model).reset_state(name) : model_of(model).reset_state(); });
}
