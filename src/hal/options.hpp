// Reading the options of a device URI, and those in the environment.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::hal {

/// A driver asks for each option that it knows, then calls `finish`. Bad values throw InputError.
class OptionReader {
 public:
  OptionReader(std::string driver, DeviceOptions options) : driver_(std::move(driver)), unread_(std::move(options)) {}

  std::optional<uint64_t> number(const std::string& key, uint64_t lowest, uint64_t highest);
  /// An option that is 0 or 1.
  bool flag(const std::string& key, bool otherwise) { return number(key, 0, 1).value_or(otherwise ? 1 : 0) == 1; }
  std::optional<std::string> text(const std::string& key);
  /// Throws InputError if an option is left that nobody asked for.
  void finish() const;

 private:
  std::string driver_;
  DeviceOptions unread_;
  std::vector<std::string> known_;
};

/// Applies the options that all GPU drivers have. Limits are only ever lowered, but `cores` is a plain setting.
void read_gpu_limits(OptionReader& options, Target& target);

/// Applies the options that every driver has: the checked mode, and the switches of fast paths.
void read_common_options(OptionReader& options, Target& target);

}  // namespace pumice::hal
