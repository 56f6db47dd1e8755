// Reading the options of a device URI, and those in the environment.
#include "hal/options.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/check.hpp"
#include "base/system.hpp"
#include "hal/architectures.hpp"

namespace pumice::hal {

std::optional<std::string> OptionReader::text(const std::string& key) {
  known_.push_back(key);
  const auto option = unread_.extract(key);
  return option ? std::optional(option.mapped()) : std::nullopt;
}

std::optional<uint64_t> OptionReader::number(const std::string& key, uint64_t lowest, uint64_t highest) {
  const std::optional<std::string> option = text(key);
  if (!option) return std::nullopt;
  const std::string& digits = *option;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  require<InputError>(
      error == std::errc() && end == digits.data() + digits.size() && value >= lowest && value <= highest,
      "the {} option {} must be a whole number from {} to {}, but is {:?}", driver_, key, lowest, highest, digits);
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
    for (uint32_t& limit : target.max_workgroups) limit = std::min(limit, static_cast<uint32_t>(*count));
  }
  if (const auto count = options.number("cores", 1, UINT16_MAX)) {
    target.cores = static_cast<int>(*count);
    target.is_emulated = false;
  }
  // No lower than Vulkan lets a device have them.
  const auto lower = [&](const char* key, int lowest, int& limit) {
    limit = std::min(limit, static_cast<int>(options.number(key, lowest, INT32_MAX).value_or(INT32_MAX)));
  };
  lower("max_bindings", 4, target.max_bindings);
  lower("max_group_threads", 128, target.max_workgroup_threads);
  lower("max_shared_bytes", 16384, target.shared_memory_bytes);
  if (!options.flag("int64", true)) target.int64 = false;
  if (!options.flag("fma", true)) target.multiply_add = MultiplyAdd::kSplit;
  target.relaxes_sums = options.flag("relaxed_sums", target.relaxes_sums);
  if (!options.flag("narrow_storage", true)) {
    target.storage_8bit = target.storage_16bit = false;
    target.fragment.reset();
  }
  if (!options.flag("dot_products", true)) target.dots = {};
  if (!options.flag("subgroups", true)) {
    target.subgroup_size = 1;
    target.fragment.reset();
  }
  target.is_probed = options.flag("probe", os::environment_variable("PUMICE_PROBE") != "0");
  if (const auto microseconds = options.number("submit_us", 1, UINT32_MAX))
    target.submit_seconds = 1e-6 * static_cast<double>(*microseconds);
  read_common_options(options, target);
  if (const auto name = options.text("architecture")) impersonate(architecture_named(*name), target);
}

void read_common_options(OptionReader& options, Target& target) {
  target.is_checked = options.flag("checked", false);
  target.fast_paths = {.passes = options.flag("passes", true),
                       .attention = options.flag("attention", true),
                       .fusion = options.flag("fusion", true),
                       .packing = options.flag("packing", true),
                       .winograd = options.flag("winograd", true),
                       .fragment_layout = options.flag("fragment_layout", true),
                       .split_k = options.flag("split_k", true)};
}

}  // namespace pumice::hal
