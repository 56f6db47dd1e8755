// Reading the options of a device URI, and those in the environment.
#include "hal/options.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/check.hpp"

namespace pumice::hal {

std::optional<uint64_t> OptionReader::number(const std::string& key, uint64_t lowest, uint64_t highest) {
  known_.push_back(key);
  const auto option = unread_.extract(key);
  if (!option) return std::nullopt;
  const std::string& text = option.mapped();
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require<InputError>(error == std::errc() && end == text.data() + text.size() && value >= lowest && value <= highest,
                      "the {} option {} must be a whole number from {} to {}, but is {:?}", driver_, key, lowest,
                      highest, text);
  return value;
}

void OptionReader::finish() const {
  if (unread_.empty()) return;
  fail<InputError>("the {} driver has no option {:?}; it has {}", driver_, unread_.begin()->first,
                   fmt::join(known_, ", "));
}

void read_gpu_limits(OptionReader& options, Target& target) {
  if (const auto bytes = options.number("max_binding_bytes", target.binding_alignment, UINT64_MAX)) {
    target.max_binding_bytes = std::min(target.max_binding_bytes, *bytes);
  }
  if (const auto count = options.number("max_groups", 1, UINT32_MAX)) {
    for (uint32_t& limit : target.max_groups) limit = std::min(limit, static_cast<uint32_t>(*count));
  }
  if (const auto count = options.number("cores", 1, UINT16_MAX)) {
    target.cores = static_cast<int>(*count);
    target.is_emulated = false;
  }
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace pumice::hal
