// Device URIs: `driver[://[index or UUID][?key=value&...]]`.
#include "hal/uri.hpp"

#include <algorithm>
#include <utility>

#include "base/check.hpp"

namespace pumice::hal {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr size_t kUuidDigits = 32;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::string lowered(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

/// What stands before the first `separator`, and what stands after it.
std::pair<std::string_view, std::string_view> cut(std::string_view text, std::string_view separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return {text, {}};
  return {text.substr(0, at), text.substr(at + separator.size())};
}

std::vector<std::string> split(std::string_view text, std::string_view separator) {
  std::vector<std::string> entries;
  while (!text.empty()) {
    const auto [entry, rest] = cut(text, separator);
    if (!trimmed(entry).empty()) entries.emplace_back(trimmed(entry));
    text = rest;
  }
  return entries;
}

bool consists_of(std::string_view text, std::string_view alphabet) {
  return text.find_first_not_of(alphabet) == std::string_view::npos;
}

std::string without_dashes(std::string uuid) {
  std::erase(uuid, '-');
  return uuid;
}

bool is_uuid(const std::string& text) {
  return consists_of(text, "0123456789abcdef-") && without_dashes(text).size() == kUuidDigits;
}

}  // namespace

bool DeviceUri::selects(const DeviceInfo& info) const {
  if (is_uuid(device)) return without_dashes(device) == without_dashes(info.uuid);
  const size_t zeros = std::min(device.find_first_not_of('0'), device.size());
  return device.substr(zeros) == (info.device_id == 0 ? "" : std::to_string(info.device_id));
}

DeviceUri parse_uri(std::string_view text) {
  const auto expect = [&](bool condition, std::string_view problem) {
    require<InputError>(condition,
                        "{:?} is not a device URI: {}. The form is driver[://[index or UUID][?key=value&...]], as in "
                        "\"cpu\", \"vulkan://0\" or \"cpu://?threads=4\"",
                        text, problem);
  };
  const auto [driver, rest] = cut(trimmed(text), "://");
  const auto [device, query] = cut(rest, "?");
  DeviceUri uri{.driver = lowered(driver), .device = lowered(device)};
  expect(!driver.empty(), "it names no driver");
  expect(consists_of(uri.driver, "abcdefghijklmnopqrstuvwxyz0123456789_-"), "only \"://\" may follow the driver");
  expect(consists_of(uri.device, kDigits) || is_uuid(uri.device), "the device is neither an index nor a UUID");
  for (const std::string& option : split(query, "&")) {
    const auto [key, value] = cut(option, "=");
    expect(!key.empty() && !value.empty(), fmt::format("the option {:?} is not key=value", option));
    expect(uri.options.emplace(key, value).second, fmt::format("the option {:?} is given twice", key));
  }
  return uri;
}

std::vector<std::string> split_uris(std::string_view list) { return split(list, ","); }

std::string format_uri(std::string_view driver, int device_id, const DeviceOptions& options) {
  std::string uri = fmt::format("{}://{}", driver, device_id);
  char separator = '?';
  for (const auto& [key, value] : options) uri += fmt::format("{}{}={}", std::exchange(separator, '&'), key, value);
  return uri;
}

std::string format_uuid(std::span<const uint8_t, 16> bytes) {
  std::string text;
  for (const uint8_t byte : bytes) text += fmt::format("{:02x}", byte);
  for (const size_t dash : {8U, 13U, 18U, 23U}) text.insert(dash, "-");
  return text;
}

}  // namespace pumice::hal
