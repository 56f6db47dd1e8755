// A model's inputs: from files, from literals, or made up.
#include "cli/inputs.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <random>
#include <variant>

#include "base/files.hpp"
#include "cli/image_inputs.hpp"
#include "cli/literals.hpp"
#include "cli/reading.hpp"
#include "cli/sound_inputs.hpp"
#include "cli/tensor_files.hpp"
#include "cli/text.hpp"

namespace pumice::cli {
namespace {

using formats::Tensor;
using Declared = std::vector<TensorInfo>;

/// What an --input option holds for one input, before that input is looked at.
struct Given {
  struct Text {};

  std::string name;   ///< Empty if it goes by position.
  std::string value;  ///< The path or the literal.
  std::variant<Text, Tensor, Image, Sound> contents;
};

template <typename Named>
const Named* find_named(const std::vector<Named>& items, const std::string& name) {
  const auto found = std::ranges::find(items, name, &Named::name);
  return found == items.end() ? nullptr : &*found;
}

const TensorInfo& input_named(const Declared& inputs, const std::string& name) {
  if (const TensorInfo* input = find_named(inputs, name)) return *input;
  std::vector<std::string_view> names;
  for (const TensorInfo& input : inputs) names.push_back(input.name);
  fail<InputError>("the model has no input named {:?}; it takes {}", name,
                   names.empty() ? "none" : fmt::format("{:?}", fmt::join(names, ", ")));
}

bool exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(os::openable(path), ignored);
}

/// The parts of NAME=VALUE, of which either may hold an equals sign itself, and the first may be absent.
std::pair<std::optional<std::string>, std::string> split_option(const std::string& option, const Declared& inputs) {
  std::optional<std::string> name;
  for (const TensorInfo& input : inputs) {
    if (option.starts_with(input.name + "=") && (!name || input.name.size() > name->size())) name = input.name;
  }
  if (!name && option.find('=') != std::string::npos && !exists(option)) name = option.substr(0, option.find('='));
  return {name, name ? option.substr(name->size() + 1) : option};
}

bool is_file(const std::string& value) { return exists(value) || !is_literal(value); }

/// With the inputs' own names for those that an archive had to encode.
std::vector<Tensor> read_for(const Declared& inputs, const std::string& path) {
  std::vector<Tensor> tensors = read_tensors(path);
  for (const TensorInfo& input : inputs) {
    const std::string encoded = archive_name(input.name);
    if (find_named(inputs, encoded) != nullptr || find_named(tensors, input.name) != nullptr) continue;
    if (const auto found = std::ranges::find(tensors, encoded, &Tensor::name); found != tensors.end())
      found->name = input.name;
  }
  return tensors;
}

std::vector<Given> read_option(const std::string& option, const Declared& inputs) {
  const auto [name, value] = split_option(option, inputs);
  require<InputError>(!value.empty(), "--input {:?} names no file and holds no number", option);
  std::vector<Given> given;
  Given single{name.value_or(""), value, Given::Text()};
  const auto decode = [&](std::span<const std::byte> bytes) {
    if (is_image(bytes)) {
      single.contents = decode_image(bytes);
    } else if (is_sound(bytes)) {
      single.contents = decode_sound(bytes);
    }
    return !std::holds_alternative<Given::Text>(single.contents);
  };
  // A .pb file has no signature, and may start as any other file does.
  if (!is_file(value) || (!value.ends_with(".pb") && read_file(value, decode))) {
    given.push_back(std::move(single));
    return given;
  }

  std::vector<Tensor> tensors = read_for(inputs, value);
  if (name) {
    const auto found = tensors.size() == 1 ? tensors.begin() : std::ranges::find(tensors, *name, &Tensor::name);
    require<InputError>(found != tensors.end(), "input {:?}: {:?} holds {} arrays, and none is named {:?}", *name,
                        value, tensors.size(), *name);
    given.push_back({*name, value, std::move(*found)});
    return given;
  }
  for (Tensor& tensor : tensors) {
    // NumPy makes up such names, and those in the test data that comes with a model are often out of date.
    const bool is_positional =
        find_named(inputs, tensor.name) == nullptr && (tensor.name.starts_with("arr_") || value.ends_with(".pb"));
    given.push_back({is_positional ? "" : tensor.name, value, std::move(tensor)});
  }
  return given;
}

void name_by_position(std::vector<Given>& given, const Declared& inputs) {
  for (Given& one : given) {
    if (!one.name.empty()) continue;
    const auto is_free = [&](const TensorInfo& input) { return find_named(given, input.name) == nullptr; };
    const auto input = std::ranges::find_if(inputs, is_free);
    require<InputError>(input != inputs.end(), "{:?} is for no input: {} inputs were given, but the model takes {}",
                        one.value, given.size(), inputs.size());
    one.name = input->name;
  }
}

/// The model's inputs, with the sizes that --shape gives.
Declared declared_inputs(const Model& model, const Arguments& arguments) {
  Declared inputs = model.inputs();
  for (const auto& [name, shape] : arguments.shapes) {
    TensorInfo& input = inputs[&input_named(inputs, name) - inputs.data()];
    const auto fits = [](const Dimension& own, int64_t size) { return fixed_size(own).value_or(size) == size; };
    require<InputError>(!input.shape || std::ranges::equal(*input.shape, shape, fits),
                        "input {:?}: --shape gives [{}], but the model takes {}", name, fmt::join(shape, ","),
                        describe_type(input));
    input.shape.emplace(shape.begin(), shape.end());
  }
  return inputs;
}

// An option that changes nothing is more likely a misunderstanding than a wish.
void require_media_for_options(const std::vector<Given>& given, const MediaOptions& options) {
  const auto is_an_image = [](const Given& one) { return std::holds_alternative<Image>(one.contents); };
  const auto is_a_sound = [](const Given& one) { return std::holds_alternative<Sound>(one.contents); };
  const bool has_image = std::ranges::any_of(given, is_an_image);
  const bool has_sound = std::ranges::any_of(given, is_a_sound);
  require<InputError>(has_image || (options.channels.empty() && options.mean.empty() && options.deviation.empty()),
                      "--channels, --mean and --std are for images, and no input is one");
  require<InputError>(has_sound || !options.rate, "--rate is for sounds, and no input is one");
  require<InputError>(has_image || has_sound || (options.layout.empty() && options.fit.empty() && !options.scale),
                      "--layout, --fit and --scale are for images and sounds, and no input is one");
}

// A flat list takes a fixed shape with as many elements. Otherwise a literal gets the leading axes that it lacks.
void fit_literal(Tensor& tensor, const TensorInfo& input) {
  if (!input.shape || tensor.shape.empty()) return;
  std::vector<int64_t> fixed;
  double count = 1;
  for (const Dimension& dimension : *input.shape) {
    fixed.push_back(fixed_size(dimension).value_or(1));
    count *= static_cast<double>(fixed.back());
  }
  if (tensor.shape.size() == 1 && count == static_cast<double>(tensor.size())) tensor.shape = fixed;
  if (tensor.shape.size() < fixed.size())
    tensor.shape.insert(tensor.shape.begin(), fixed.size() - tensor.shape.size(), 1);
}

PreparedInput prepare(Given given, const TensorInfo& input, const MediaOptions& options) try {
  const auto from_file = [&](PreparedInput prepared) {
    prepared.source = fmt::format("from {:?}, {}", given.value, prepared.source);
    return prepared;
  };
  PreparedInput prepared;
  if (auto* tensor = std::get_if<Tensor>(&given.contents)) {
    prepared.tensor = formats::convert(std::move(*tensor), input.dtype);
  } else if (const auto* image = std::get_if<Image>(&given.contents)) {
    prepared = from_file(prepare_image(*image, input, options));
  } else if (auto* sound = std::get_if<Sound>(&given.contents)) {
    prepared = from_file(prepare_sound(std::move(*sound), input, options));
  } else {
    prepared = {parse_literal(given.value, input.dtype), "from a literal"};
    fit_literal(prepared.tensor, input);
  }
  prepared.tensor.name = input.name;
  return prepared;
} catch (const InputError& error) {
  fail<InputError>("input {:?}: {}", input.name, error.what());
}

/// Gives shapes to the inputs that have none of their own.
class ShapeMaker {
 public:
  ShapeMaker(const Model& model, const Arguments& arguments, Inputs& inputs) : made_up_(inputs.made_up) {
    for (const auto& [name, shape] : arguments.shapes) learn(input_named(model.inputs(), name), shape);
    for (const PreparedInput& input : inputs.prepared)
      learn(input_named(model.inputs(), input.tensor.name), input.tensor.shape);
  }

  /// Zeros. A dimension that no given input decides has size 1.
  Tensor blank(const TensorInfo& input) {
    require<InputError>(input.shape.has_value(), "input {:?} has no declared shape, so it needs --input or --shape",
                        input.name);
    Tensor tensor = {.name = input.name, .dtype = input.dtype};
    double elements = 1;
    for (const Dimension& dimension : *input.shape) {
      const auto* name = std::get_if<std::string>(&dimension);
      const std::optional<int64_t> size = name && sizes_.contains(*name) ? sizes_.at(*name) : fixed_size(dimension);
      if (!size) made_up_.push_back({input.name, tensor.shape.size(), name ? std::optional(*name) : std::nullopt});
      tensor.shape.push_back(size.value_or(1));
      elements *= static_cast<double>(tensor.shape.back());
    }
    require<InputError>(elements <= INT32_MAX, "input {:?} is too large", input.name);
    tensor.bytes.resize(static_cast<size_t>(elements) * size_of(input.dtype));
    return tensor;
  }

 private:
  void learn(const TensorInfo& input, const std::vector<int64_t>& shape) {
    if (!input.shape || input.shape->size() != shape.size()) return;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const auto* name = std::get_if<std::string>(&(*input.shape)[axis])) sizes_[*name] = shape[axis];
    }
  }

  std::map<std::string, int64_t> sizes_;
  std::vector<MadeUpSize>& made_up_;
};

void fill(Tensor& tensor, const auto& next_element) {
  for (size_t offset = 0; offset < tensor.bytes.size(); offset += size_of(tensor.dtype))
    next_element().store(&tensor.bytes[offset]);
}

}  // namespace

std::vector<Input> Inputs::views() const {
  std::vector<Input> inputs;
  for (const PreparedInput& input : prepared)
    inputs.push_back({.name = input.tensor.name, .value = input.tensor.view()});
  return inputs;
}

Rows Inputs::rows() const {
  Rows rows;
  for (const auto& [tensor, source, options] : prepared) {
    const std::string type = tensor.name + ": " + type_of(tensor);
    const bool is_brief = options.empty();
    rows.push_back({"Input", is_brief && !source.empty() ? fmt::format("{}, {}", type, source) : type});
    if (!is_brief) rows.insert(rows.end(), {{"", source}, {"", "read as by " + options}});
  }
  if (!made_up.empty()) rows.push_back({"Note", made_up_note()});
  return rows;
}

std::string Inputs::made_up_note() const {
  std::vector<std::string> named;
  std::vector<std::string> unnamed;
  for (const auto& [input, axis, name] : made_up) {
    if (!name) unnamed.push_back(fmt::format("axis {} of {:?}", axis, input));
    if (name && std::ranges::count(named, *name + "=1") == 0) named.push_back(*name + "=1");
  }
  std::vector<std::string> parts;
  if (!named.empty()) parts.push_back(fmt::format("{} (set by --dim NAME=N)", fmt::join(named, ", ")));
  if (!unnamed.empty()) {
    parts.push_back(
        fmt::format("1 for {} (with no name for --dim, set by --shape INPUT=N,N,...)", fmt::join(unnamed, ", ")));
  }
  return parts.empty() ? "" : fmt::format("Open sizes were made up: {}", fmt::join(parts, "; "));
}

std::vector<std::string> input_files(const Model& model, const Arguments& arguments) {
  std::vector<std::string> files;
  for (const std::string& option : arguments.inputs) {
    if (std::string value = split_option(option, model.inputs()).second; is_file(value))
      files.push_back(std::move(value));
  }
  return files;
}

Inputs read_inputs(const Model& model, const Arguments& arguments) {
  const Declared declared = declared_inputs(model, arguments);
  std::vector<Given> given;
  for (const std::string& option : arguments.inputs)
    std::ranges::move(read_option(option, declared), std::back_inserter(given));
  name_by_position(given, declared);
  require_media_for_options(given, arguments.media);

  Inputs inputs;
  std::vector<Tensor> fillers;  // single numbers, which fill their inputs
  for (Given& one : given) {
    const TensorInfo& input = input_named(declared, one.name);
    const bool is_text = std::holds_alternative<Given::Text>(one.contents);
    PreparedInput prepared = prepare(std::move(one), input, arguments.media);
    if (is_text && prepared.tensor.shape.empty() && input.shape) {
      fillers.push_back(std::move(prepared.tensor));
      continue;
    }
    const auto shape = arguments.shapes.find(input.name);
    require<InputError>(shape == arguments.shapes.end() || shape->second == prepared.tensor.shape,
                        "input {:?} is {}, but --shape gives {}", input.name, type_of(prepared.tensor),
                        describe_type(input));
    inputs.prepared.push_back(std::move(prepared));
  }
  ShapeMaker shapes(model, arguments, inputs);
  for (const Tensor& filler : fillers) {
    Tensor tensor = shapes.blank(input_named(declared, filler.name));
    fill(tensor, [&] { return filler.at(0); });
    const std::string source = tensor.size() == 1 ? "from a literal" : "filled with " + formats::text_of(filler.at(0));
    inputs.prepared.push_back({std::move(tensor), source});
  }
  return inputs;
}

Inputs all_inputs(const Model& model, const Arguments& arguments) {
  Inputs inputs = read_inputs(model, arguments);
  ShapeMaker shapes(model, arguments, inputs);
  std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): runs are to be comparable
  std::uniform_real_distribution<double> uniform;
  for (const TensorInfo& input : declared_inputs(model, arguments)) {
    const auto is_it = [&](const PreparedInput& prepared) { return prepared.tensor.name == input.name; };
    if (std::ranges::any_of(inputs.prepared, is_it)) continue;
    Tensor tensor = shapes.blank(input);
    fill(tensor, [&] { return Scalar::of_real(input.dtype, is_float(input.dtype) ? uniform(random) : 1); });
    inputs.prepared.push_back({std::move(tensor), "made up"});
  }
  return inputs;
}

std::vector<Input> as_inputs(const std::vector<Tensor>& tensors) {
  std::vector<Input> inputs;
  for (const Tensor& tensor : tensors) inputs.push_back({.name = tensor.name, .value = tensor.view()});
  return inputs;
}

}  // namespace pumice::cli
