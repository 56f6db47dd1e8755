// A model's settings, from config.json or GGUF's metadata, with a check on each that is read.
#include "formats/language/settings.hpp"

#include <algorithm>
#include <cfloat>

#include "base/check.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::language {
namespace {

using nlohmann::json;

// A parsed value takes up to 100 bytes. The index of a model with 100,000 tensors is a tenth of both.
constexpr int64_t kMaxJsonValues = int64_t{1} << 21;
constexpr size_t kMaxJsonBytes = 100'000'000;

bool is_count(const json& value) {
  return value.is_number_integer() && value.get<double>() >= 0 && value.get<double>() <= INT32_MAX;
}
bool is_size(const json& value) { return is_count(value) && value.get<double>() > 0; }
bool is_magnitude(const json& value) {
  return value.is_number() && value.get<double>() >= 0 && value.get<double>() <= FLT_MAX;
}
bool is_positive(const json& value) { return is_magnitude(value) && value.get<double>() >= FLT_MIN; }
bool is_text(const json& value) { return value.is_string(); }

std::string shown(const json& value) {
  if (value.is_string()) return fmt::format("{:.200?}", value.get_ref<const std::string&>());
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  return value.is_structured() ? fmt::format("an {}", value.type_name()) : value.dump();
}

}  // namespace

json parse_json_object(std::span<const std::byte> bytes) {
  const std::string_view text = formats::as_text(bytes);
  const auto starts_value = [](char letter) { return letter == ',' || letter == '[' || letter == '{'; };
  require<ModelError>(text.size() <= kMaxJsonBytes && std::ranges::count_if(text, starts_value) <= kMaxJsonValues,
                      "its JSON is too long to be read");
  json parsed = json::parse(text, nullptr, false);
  require<ModelError>(!parsed.is_discarded(), "its JSON is cut short or damaged");
  require<ModelError>(parsed.is_object(), "its JSON is not an object");
  return parsed;
}

const json* Settings::find(const std::string& key) {
  const auto found = object_->find(*seen_.insert(prefix_ + key).first);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

template <typename T>
T Settings::read(const std::string& key, std::optional<T> fallback, std::string_view expected,
                 bool (*fits)(const json&)) {
  const json* value = find(key);
  if (!value && fallback) return std::move(*fallback);
  require<ModelError>(value != nullptr, "the setting {:?} is missing", prefix_ + key);
  if (!fits(*value)) fail<ModelError>("the setting {:?} is {}, but must be {}", prefix_ + key, shown(*value), expected);
  return value->get<T>();
}

int64_t Settings::count(const std::string& key, std::optional<int64_t> fallback) {
  return read(key, fallback, "an integer from 0 to 2^31 - 1", is_count);
}

int64_t Settings::size(const std::string& key, std::optional<int64_t> fallback) {
  return read(key, fallback, "an integer from 1 to 2^31 - 1", is_size);
}

double Settings::number(const std::string& key, std::optional<double> fallback) {
  return read(key, fallback, "a finite number of 0 or more", is_magnitude);
}

double Settings::positive(const std::string& key, std::optional<double> fallback) {
  return read(key, fallback, "a finite number above 0", is_positive);
}

bool Settings::flag(const std::string& key, bool fallback) {
  return read<bool>(key, fallback, "true or false", [](const json& value) { return value.is_boolean(); });
}

std::string Settings::text(const std::string& key, std::optional<std::string> fallback) {
  return read(key, std::move(fallback), "text", is_text);
}

std::vector<double> Settings::numbers(const std::string& key) {
  return read<std::vector<double>>(key, {}, "a list of finite numbers of 0 or more", [](const json& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), is_magnitude);
  });
}

std::vector<std::string> Settings::texts(const std::string& key) {
  return read<std::vector<std::string>>(key, {}, "a list of names", [](const json& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), is_text);
  });
}

Settings Settings::section(const std::string& key) {
  static const json nothing;
  const json* value = find(key);
  require<ModelError>(!value || value->is_object(), "the setting {:?} must be an object", prefix_ + key);
  return Settings(value ? *value : nothing);
}

void Settings::support(const std::string& key, bool is_supported) const {
  if (is_supported) return;
  const auto value = object_->find(prefix_ + key);
  fail<UnsupportedError>("its setting {:.200?} is {}, which is not supported. pumice.torch.export may take the model",
                         prefix_ + key, value == object_->end() ? "missing" : shown(*value));
}

void Settings::refuse_unread() const {
  for (const auto& [key, value] : object_->items()) {
    if (key.starts_with(prefix_)) support(key.substr(prefix_.size()), seen_.contains(key) || value.is_null());
  }
}

}  // namespace pumice::language
