// A model's inputs, from files or made up.
#include "cli/inputs.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <random>

#include "base/check.hpp"
#include "base/visit.hpp"
#include "cli/tensor_files.hpp"

namespace pumice::cli {
namespace {

using formats::Tensor;

template <typename Named>
const Named* find_named(const std::vector<Named>& items, const std::string& name) {
  const auto found = std::ranges::find(items, name, &Named::name);
  return found == items.end() ? nullptr : &*found;
}

/// The NAME of NAME=FILE. Either part may hold an equals sign itself.
std::optional<std::string> name_in(const std::string& option, const Model& model) {
  std::optional<std::string> longest;
  for (const TensorInfo& input : model.inputs()) {
    if (option.starts_with(input.name + "=") && (!longest || input.name.size() > longest->size())) longest = input.name;
  }
  std::error_code ignored;
  if (longest || option.find('=') == std::string::npos || std::filesystem::exists(option, ignored)) return longest;
  return option.substr(0, option.find('='));
}

/// With the inputs' own names for those that an archive had to encode.
std::vector<Tensor> read_for(const Model& model, const std::string& path) {
  std::vector<Tensor> tensors = read_tensors(path);
  for (const TensorInfo& input : model.inputs()) {
    const std::string encoded = archive_name(input.name);
    if (find_named(model.inputs(), encoded) != nullptr || find_named(tensors, input.name) != nullptr) continue;
    if (const auto found = std::ranges::find(tensors, encoded, &Tensor::name); found != tensors.end())
      found->name = input.name;
  }
  return tensors;
}

Tensor read_named(const Model& model, const std::string& name, const std::string& path) {
  const std::vector<Tensor> tensors = read_for(model, path);
  const Tensor* found = tensors.size() == 1 ? tensors.data() : find_named(tensors, name);
  require<InputError>(found != nullptr, "{:?} holds {} arrays, and none is named {:?}", path, tensors.size(), name);
  Tensor tensor = *found;
  tensor.name = name;
  return tensor;
}

/// Whether NumPy was given the array without a name.
bool is_positional(const Tensor& tensor, const Model& model) {
  return tensor.name.empty() || (tensor.name.starts_with("arr_") && find_named(model.inputs(), tensor.name) == nullptr);
}

void name_by_position(std::vector<Tensor>& tensors, const Model& model) {
  for (Tensor& tensor : tensors) {
    if (!is_positional(tensor, model)) continue;
    const auto is_free = [&](const TensorInfo& input) { return find_named(tensors, input.name) == nullptr; };
    const auto input = std::ranges::find_if(model.inputs(), is_free);
    require<InputError>(input != model.inputs().end(), "{} inputs were given, but the model takes {}", tensors.size(),
                        model.inputs().size());
    tensor.name = input->name;
  }
}

std::map<std::string, int64_t> named_sizes(const Model& model, const std::vector<Tensor>& tensors) {
  std::map<std::string, int64_t> sizes;
  for (const Tensor& tensor : tensors) {
    const TensorInfo* input = find_named(model.inputs(), tensor.name);
    if (input == nullptr || !input->shape || input->shape->size() != tensor.shape.size()) continue;
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (const auto* name = std::get_if<std::string>(&(*input->shape)[axis])) sizes[*name] = tensor.shape[axis];
    }
  }
  return sizes;
}

Tensor make_up(const TensorInfo& input, const std::map<std::string, int64_t>& sizes, std::mt19937& random) {
  require<InputError>(input.shape.has_value(), "input {:?} has no declared shape, so it needs --input", input.name);
  Tensor tensor = {.name = input.name, .dtype = input.dtype};
  size_t bytes = size_of(input.dtype);
  for (const Dimension& dimension : *input.shape) {
    tensor.shape.push_back(match(
        dimension, [](std::monostate) { return int64_t{1}; }, [](int64_t size) { return size; },
        [&](const std::string& name) { return sizes.contains(name) ? sizes.at(name) : 1; }));
    require<InputError>(!__builtin_mul_overflow(bytes, tensor.shape.back(), &bytes), "input {:?} is too large",
                        input.name);
  }
  tensor.bytes.resize(bytes);
  std::uniform_real_distribution<double> uniform;
  for (size_t offset = 0; offset < bytes; offset += size_of(input.dtype)) {
    Scalar::of_real(input.dtype, is_float(input.dtype) ? uniform(random) : 1).store(&tensor.bytes[offset]);
  }
  return tensor;
}

}  // namespace

std::string file_in(const std::string& option, const Model& model) {
  const std::optional<std::string> name = name_in(option, model);
  return name ? option.substr(name->size() + 1) : option;
}

std::vector<Tensor> read_inputs(const Model& model, const std::vector<std::string>& options) {
  std::vector<Tensor> tensors;
  for (const std::string& option : options) {
    if (const std::optional<std::string> name = name_in(option, model)) {
      tensors.push_back(read_named(model, *name, file_in(option, model)));
    } else {
      for (Tensor& tensor : read_for(model, option)) {
        // The test data that comes with a model goes by position, and its names are often out of date.
        if (option.ends_with(".pb") && find_named(model.inputs(), tensor.name) == nullptr) tensor.name.clear();
        tensors.push_back(std::move(tensor));
      }
    }
  }
  name_by_position(tensors, model);
  for (Tensor& tensor : tensors) {
    const TensorInfo* input = find_named(model.inputs(), tensor.name);
    try {
      if (input != nullptr) tensor = formats::convert(std::move(tensor), input->dtype);
    } catch (const InputError& error) {
      fail<InputError>("input {:?}: {}", input->name, error.what());
    }
  }
  return tensors;
}

std::vector<Tensor> all_inputs(const Model& model, const std::vector<std::string>& options) {
  std::vector<Tensor> tensors = read_inputs(model, options);
  const std::map<std::string, int64_t> sizes = named_sizes(model, tensors);
  std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): runs are to be comparable
  for (const TensorInfo& input : model.inputs()) {
    if (find_named(tensors, input.name) == nullptr) tensors.push_back(make_up(input, sizes, random));
  }
  return tensors;
}

std::vector<Input> as_inputs(const std::vector<Tensor>& tensors) {
  std::vector<Input> inputs;
  for (const Tensor& tensor : tensors) inputs.push_back({.name = tensor.name, .value = tensor.view()});
  return inputs;
}

}  // namespace pumice::cli
