// A model's settings, from config.json or GGUF's metadata, with a check on each that is read.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace pumice::language {

/// Throws ModelError unless the bytes are a JSON object of a bounded size.
nlohmann::json parse_json_object(std::span<const std::byte> bytes);

/// A key whose value is null counts as missing. Each reader throws ModelError, naming the key, if the value is of
/// another kind, or is missing and has no `fallback`.
class Settings {
 public:
  /// Sees the keys of `object` that start with `prefix`, without it. The object must outlive it.
  explicit Settings(const nlohmann::json& object, std::string prefix = "")
      : object_(&object), prefix_(std::move(prefix)) {}

  /// Null if the key is missing.
  const nlohmann::json* find(const std::string& key);
  bool has(const std::string& key) { return find(key) != nullptr; }
  /// Whether the key is there with the value null, which switches a setting off where its absence gives a default.
  bool is_null(const std::string& key) { return !has(key) && object_->contains(prefix_ + key); }

  /// An integer that is at least 0, and small enough that products of two cannot overflow.
  int64_t count(const std::string& key, std::optional<int64_t> fallback = {});
  /// The same, but at least 1.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {});
  /// A finite number that is at least 0.
  double number(const std::string& key, std::optional<double> fallback = {});
  /// The same, but more than 0.
  double positive(const std::string& key, std::optional<double> fallback = {});
  bool flag(const std::string& key, bool fallback);
  std::string text(const std::string& key, std::optional<std::string> fallback = {});
  std::vector<double> numbers(const std::string& key);
  std::vector<std::string> texts(const std::string& key);
  /// An empty one if the key is missing.
  Settings section(const std::string& key);

  /// Throws UnsupportedError, naming the key, unless `is_supported`.
  void support(const std::string& key, bool is_supported) const;
  /// Throws UnsupportedError for a key that has not been looked at.
  void refuse_unread() const;

 private:
  template <typename T>
  T read(const std::string& key, std::optional<T> fallback, std::string_view expected,
         bool (*fits)(const nlohmann::json&));

  const nlohmann::json* object_;
  std::string prefix_;
  std::set<std::string> seen_;
};

}  // namespace pumice::language
