// The JSON of a module file: reading it with a check on every entry, and writing it.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/module/container.hpp"

namespace pumice::module_file {

/// A place in a document. Each way to read it throws ModelError, naming the key, if something else is there.
class Entry {
 public:
  static Entry parse(std::string_view document);

  bool has(const char* key) const;
  Entry operator[](const char* key) const;
  std::vector<Entry> items() const;
  /// The items, or with `key` missing, none.
  std::vector<Entry> items_if_any(const char* key) const {
    return has(key) ? (*this)[key].items() : std::vector<Entry>();
  }

  bool is_null() const;
  bool is_integer() const;
  int64_t integer(int64_t low = INT64_MIN, int64_t high = INT64_MAX) const;
  /// An integer below `count`.
  size_t index(size_t count) const { return integer(0, static_cast<int64_t>(count) - 1); }
  uint64_t word() const;
  bool flag() const;
  std::string text() const;
  DType dtype() const;
  Extent extent() const;
  Literal literal(const SharedBytes& data) const;

  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  Entry(std::shared_ptr<const nlohmann::json> value, const char* key) : value_(std::move(value)), key_(key) {}

  std::shared_ptr<const nlohmann::json> value_;
  const char* key_;
};

/// A JSON value as text.
using Json = std::string;
using Members = std::vector<std::pair<std::string_view, Json>>;

Json json_object(const Members& members);
Json json_array(std::span<const Json> items);
/// A string, or for bytes that are not UTF-8 an array of their values.
Json json_text(std::string_view text);
Json json_extent(Extent extent);
Json json_literal(const Literal& literal, ContainerWriter& container);

template <typename Items, typename Convert>
Json json_array(const Items& items, const Convert& convert) {
  std::vector<Json> converted;
  for (const auto& item : items) converted.push_back(convert(item));
  return json_array(converted);
}

}  // namespace pumice::module_file
