// The JSON of a module file: reading it with a check on every entry, and writing it.
#include "formats/module/entries.hpp"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/check.hpp"
#include "graph/attributes.hpp"

namespace pumice::module_file {

Entry Entry::parse(std::string_view document) {
  auto root = std::make_shared<const nlohmann::json>(nlohmann::json::parse(document, nullptr, false));
  require<ModelError>(root->is_object(), "a part of it is not a JSON object");
  return {std::move(root), "document"};
}

void Entry::refuse(std::string_view expected) const {
  fail<ModelError>("its {:?} must be {}", std::string_view(key_), expected);
}

bool Entry::has(const char* key) const { return value_->contains(key); }
bool Entry::is_null() const { return value_->is_null(); }
bool Entry::is_integer() const { return value_->is_number_integer(); }

Entry Entry::operator[](const char* key) const {
  const auto member = value_->find(key);
  if (member == value_->end()) refuse(fmt::format("an object with {:?}", std::string_view(key)));
  return {{value_, &*member}, key};
}

std::vector<Entry> Entry::items() const {
  if (!value_->is_array()) refuse("an array");
  std::vector<Entry> items;
  for (const nlohmann::json& item : *value_) items.push_back({{value_, &item}, key_});
  return items;
}

int64_t Entry::integer(int64_t low, int64_t high) const {
  if (is_integer() && !(value_->is_number_unsigned() && word() > INT64_MAX)) {
    if (const auto number = value_->get<int64_t>(); low <= number && number <= high) return number;
  }
  refuse(fmt::format("an integer from {} to {}", low, high));
}

uint64_t Entry::word() const {
  if (!value_->is_number_unsigned()) refuse("an integer of 0 or more");
  return value_->get<uint64_t>();
}

bool Entry::flag() const {
  if (!value_->is_boolean()) refuse("true or false");
  return value_->get<bool>();
}

std::string Entry::text() const {
  if (value_->is_string()) return value_->get<std::string>();
  if (!value_->is_array()) refuse("text");
  std::string bytes;
  for (const Entry& byte : items()) bytes += static_cast<char>(byte.integer(0, UINT8_MAX));
  return bytes;
}

DType Entry::dtype() const {
  const std::string name = text();
  if (const std::optional<DType> named = dtype_named(name)) return *named;
  refuse(fmt::format("an element type, not {:?}", name));
}

Extent Entry::extent() const { return {(*this)["offset"].word(), (*this)["bytes"].word()}; }

Literal Entry::literal(const SharedBytes& data) const {
  std::vector<int64_t> shape;
  for (const Entry& size : (*this)["shape"].items()) shape.push_back(size.integer(0));
  if (shape.size() > kMaxRank) refuse(fmt::format("of at most {} axes", kMaxRank));
  const SharedBytes section = section_of(data, (*this)["data"].extent());
  const DType type = (*this)["dtype"].dtype();
  if (!has("packed") || !(*this)["packed"].flag())
    return {type, std::move(shape), section.bytes, section.owner, section.backing};
  if (!is_small(type) || shape.empty()) refuse("a tensor of a small type, to be packed");
  const Literal bytes(DType::kU8, {std::ssize(section.bytes)}, section.bytes, section.owner, section.backing);
  return Literal::of_packed(type, std::move(shape), bytes);
}

Json json_object(const Members& members) {
  Json text;
  for (const auto& [key, value] : members) text += fmt::format("{}\"{}\":{}", text.empty() ? "" : ",", key, value);
  return '{' + text + '}';
}

Json json_array(std::span<const Json> items) { return fmt::format("[{}]", fmt::join(items, ",")); }

Json json_text(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    return json_array(text, [](char byte) { return std::to_string(static_cast<unsigned char>(byte)); });
  }
}

Json json_extent(Extent extent) {
  return json_object({{"offset", std::to_string(extent.offset)}, {"bytes", std::to_string(extent.size)}});
}

Json json_literal(const Literal& literal, ContainerWriter& container) {
  const bool is_packed = literal.packed() != nullptr && !literal.shape().empty();
  const auto stored = std::make_shared<const Literal>(is_packed ? *literal.packed() : literal);
  Members members = {{"dtype", json_text(name_of(literal.dtype()))},
                     {"shape", to_string(literal.shape())},
                     {"data", json_extent(container.add({stored->bytes(), stored}))}};
  if (is_packed) members.emplace_back("packed", "true");
  return json_object(members);
}

}  // namespace pumice::module_file
