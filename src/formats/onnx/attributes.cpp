// The attributes of one use of an operator.
#include "formats/onnx/attributes.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

const Attribute* Attributes::attribute(std::string_view name) const {
  const auto found = std::ranges::find(node_.attributes, name, &Attribute::name);
  if (found == node_.attributes.end()) return nullptr;
  const auto* reference = std::get_if<Attribute::Reference>(&found->value);
  if (!reference) return &*found;
  if (!frame_) fail<ModelError>("an attribute refers to {:?}, but the node is not in a function", reference->name);
  if (const Attribute* given = frame_->call.attribute(reference->name)) return given;
  const std::vector<Attribute>& defaults = frame_->function.defaults;
  const auto fallback = std::ranges::find(defaults, reference->name, &Attribute::name);
  return fallback == defaults.end() ? nullptr : &*fallback;
}

template <typename T>
T Attributes::get(std::string_view name, std::optional<T> fallback, std::string_view kind) const {
  if (const Attribute* found = attribute(name)) {
    require<ModelError>(std::holds_alternative<T>(found->value), "the attribute {:?} must be {}", name, kind);
    return std::get<T>(found->value);
  }
  if (!fallback) fail<ModelError>("the attribute {:?} is missing", name);
  return std::move(*fallback);
}

int64_t Attributes::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return get(name, fallback, "an integer");
}
double Attributes::real(std::string_view name, std::optional<double> fallback) const {
  return get(name, fallback, "a float");
}
std::string Attributes::text(std::string_view name, std::optional<std::string> fallback) const {
  return get(name, std::move(fallback), "a string");
}
Integers Attributes::integers(std::string_view name, std::optional<Integers> fallback) const {
  return get(name, std::move(fallback), "a list of integers");
}
std::vector<double> Attributes::reals(std::string_view name, std::optional<std::vector<double>> fallback) const {
  return get(name, std::move(fallback), "a list of floats");
}
std::vector<std::string> Attributes::texts(std::string_view name, std::vector<std::string> fallback) const {
  return get(name, std::optional(std::move(fallback)), "a list of strings");
}
Literal Attributes::literal(std::string_view name) const { return get<Literal>(name, {}, "a tensor"); }

const GraphDef& Attributes::graph(std::string_view name) const {
  const GraphDef& graph = *get<std::shared_ptr<const GraphDef>>(name, {}, "a graph");
  const std::vector<const GraphDef*> own = node_.subgraphs();
  require<UnsupportedError>(std::ranges::find(own, &graph) != own.end(),
                            "a graph is passed to a function as an attribute");
  return graph;
}

DType Attributes::dtype(std::string_view name, std::optional<DType> fallback) const {
  if (fallback && integer(name, 0) == 0) return *fallback;
  const std::optional<DType> dtype = dtype_from_code(integer(name));
  if (!dtype) fail<UnsupportedError>("the element type {} is not supported", type_name_from_code(integer(name)));
  return *dtype;
}

std::string_view Attributes::choice(std::string_view name, std::initializer_list<std::string_view> options) const {
  const std::string chosen = text(name, std::string(*options.begin()));
  const auto* found = std::ranges::find(options, chosen);
  require<UnsupportedError>(found != options.end(), "{}={:?} is not supported", name, chosen);
  return *found;
}

}  // namespace pumice::onnx
