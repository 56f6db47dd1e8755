// A model's declared inputs, and the checking of a call against them.
#include "model/signature.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/check.hpp"
#include "base/visit.hpp"
#include "execute/array_storage.hpp"
#include "graph/primitives.hpp"

namespace pumice {

std::string describe_type(const TensorInfo& tensor) {
  if (!tensor.shape) return fmt::format("{}[...]", tensor.dtype);
  std::vector<std::string> sizes;
  for (const Dimension& dimension : *tensor.shape) {
    sizes.push_back(match(
        dimension, [](std::monostate) { return std::string("?"); }, [](int64_t size) { return std::to_string(size); },
        [](const std::string& name) { return name; }));
  }
  return fmt::format("{}[{}]", tensor.dtype, fmt::join(sizes, ","));
}

namespace model {
namespace {

constexpr size_t kMaxListedInputs = 8;  // a language model has dozens

/// An input that gives a named dimension another size than most do.
struct Dissent {
  size_t input;
  std::string name;
  size_t other_input;
  int64_t other_size;
};

std::optional<Dissent> find_dissent(std::span<const TensorInfo> declared,
                                    std::span<const std::vector<int64_t>> shapes) {
  struct Use {
    size_t input;
    int64_t size;
  };
  std::map<std::string, std::vector<Use>> uses;
  for (size_t input = 0; input < declared.size(); ++input) {
    if (!declared[input].shape || declared[input].shape->size() != shapes[input].size()) continue;
    for (size_t axis = 0; axis < shapes[input].size(); ++axis) {
      if (const auto* name = std::get_if<std::string>(&(*declared[input].shape)[axis]))
        uses[*name].push_back({input, shapes[input][axis]});
    }
  }
  for (const auto& [name, list] : uses) {
    const Use usual =
        std::ranges::max(list, {}, [&](Use use) { return std::ranges::count(list, use.size, &Use::size); });
    const auto odd = std::ranges::find_if(list, [&](Use use) { return use.size != usual.size; });
    if (odd != list.end()) return Dissent{odd->input, name, usual.input, usual.size};
  }
  return std::nullopt;
}

bool has_open_size(const TensorInfo& tensor) {
  const auto is_fixed = [](const Dimension& dimension) { return std::holds_alternative<int64_t>(dimension); };
  return !tensor.shape || !std::ranges::all_of(*tensor.shape, is_fixed);
}

}  // namespace

void refuse_inputs(std::span<const TensorInfo> declared, std::span<const std::vector<int64_t>> shapes,
                   std::string_view cause) {
  const auto describe = [&](size_t input) {
    return fmt::format("{:?} is {}{}", declared[input].name, declared[input].dtype, to_string(shapes[input]));
  };
  if (const std::optional<Dissent> dissent = find_dissent(declared, shapes)) {
    fail<InputError>("input {}, but its dimension {:?} is {} in {:?}; the inputs do not fit the model: {}",
                     describe(dissent->input), dissent->name, dissent->other_size, declared[dissent->other_input].name,
                     cause);
  }
  // The shape of an input is not to blame if the model fixes it. Its values may be, if it holds integers.
  std::vector<std::string> suspects;
  for (size_t input = 0; input < declared.size(); ++input) {
    if (has_open_size(declared[input]) || !is_float(declared[input].dtype)) suspects.push_back(describe(input));
  }
  if (suspects.size() == 1) fail<InputError>("input {}, so the inputs do not fit the model: {}", suspects[0], cause);
  if (const size_t count = suspects.size(); count > kMaxListedInputs) {
    suspects.resize(kMaxListedInputs);
    suspects.push_back(fmt::format("and {} more", count - kMaxListedInputs));
  }
  fail<InputError>("the inputs do not fit the model: {}{}", cause,
                   suspects.empty() ? "" : fmt::format(" ({})", fmt::join(suspects, ", ")));
}

void check_value(const TensorInfo& declared, const InputValue& value) {
  const std::vector<int64_t>& shape = shape_of(value);
  const auto reject = [&](std::string_view cause) {
    fail<InputError>("input {:?} is {}{}, but the model takes {}: {}", declared.name, dtype_of(value), to_string(shape),
                     describe_type(declared), cause);
  };
  if (const auto* view = std::get_if<HostView>(&value)) execute::check_view(*view);
  if (const auto* array = std::get_if<Array>(&value); array && array->is_donated())
    fail<InputError>("input {:?} was donated to an earlier call, and can no longer be used", declared.name);
  if (dtype_of(value) != declared.dtype) reject("the element type differs");
  if (declared.shape && declared.shape->size() != shape.size()) reject("the number of axes differs");
  if (shape.size() > kMaxRank) reject(fmt::format("a tensor has at most {} axes", kMaxRank));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto* fixed = declared.shape ? std::get_if<int64_t>(&(*declared.shape)[axis]) : nullptr;
    if (fixed && *fixed != shape[axis]) reject(fmt::format("the shape differs on axis {}", axis));
    if (shape[axis] > kMaxElements) reject(fmt::format("a size is at most {}", kMaxElements));
  }
}

DType dtype_of(const InputValue& value) {
  return match(
      value, [](const HostView& view) { return view.dtype; }, [](const Array& array) { return array.dtype(); });
}

const std::vector<int64_t>& shape_of(const InputValue& value) {
  const auto* view = std::get_if<HostView>(&value);
  return view ? view->shape : std::get<Array>(value).shape();
}

Literal to_literal(const InputValue& value) {
  std::vector<std::byte> bytes;
  if (const auto* view = std::get_if<HostView>(&value)) {
    bytes.assign(view->bytes.begin(), view->bytes.end());
  } else {
    const auto& array = std::get<Array>(value);
    bytes.resize(array.size_bytes());
    array.copy_to(array.dtype(), bytes);
  }
  return {dtype_of(value), shape_of(value), std::move(bytes)};
}

std::vector<TensorInfo> with_fixed_dims(std::vector<TensorInfo> tensors, const std::map<std::string, int64_t>& dims) {
  for (TensorInfo& tensor : tensors) {
    if (!tensor.shape) continue;
    for (Dimension& dimension : *tensor.shape) {
      const auto* name = std::get_if<std::string>(&dimension);
      if (name && dims.contains(*name)) dimension = dims.at(*name);
    }
  }
  return tensors;
}

void check_dims(std::span<const TensorInfo> inputs, const std::map<std::string, int64_t>& dims) {
  std::set<std::string> names;
  for (const TensorInfo& input : inputs) {
    for (const Dimension& dimension : input.shape.value_or(std::vector<Dimension>())) {
      if (const auto* name = std::get_if<std::string>(&dimension)) names.insert(*name);
    }
  }
  for (const auto& [name, size] : dims) {
    if (!names.contains(name)) {
      fail<InputError>("the model's inputs have no dimension named {:?}; {}", name,
                       names.empty() ? "none has a name" : fmt::format("they have {:?}", fmt::join(names, ", ")));
    }
    require<InputError>(size >= 0 && size <= kMaxElements, "dimension {:?} is {}, but must be from 0 to {}", name, size,
                        kMaxElements);
  }
}

std::vector<const InputValue*> match_inputs(std::span<const TensorInfo> declared, const std::vector<Input>& given) {
  std::vector<const InputValue*> values(declared.size());
  auto next = declared.begin();  // hundreds of weights may be inputs, and they mostly come in order
  for (const auto& [name, value, donate] : given) {
    const auto input =
        next != declared.end() && next->name == name ? next : std::ranges::find(declared, name, &TensorInfo::name);
    if (input == declared.end())
      fail<InputError>("the model has no input named {:?}; it takes {}", name, quoted_names(declared));
    require<InputError>(!std::exchange(values[input - declared.begin()], &value), "input {:?} is given twice", name);
    check_value(*input, value);
    next = input + 1;
  }
  for (size_t i = 0; i < declared.size(); ++i) {
    if (!values[i]) {
      fail<InputError>("input {:?} ({}) is missing; the model takes {}", declared[i].name, describe_type(declared[i]),
                       quoted_names(declared));
    }
  }
  return values;
}

}  // namespace model
}  // namespace pumice
