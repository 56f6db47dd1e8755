// Trying a GPU's fast paths once for each version of its driver, and doing without those that fail.
#include "compile/probe.hpp"

#include <fmt/ranges.h>

#include <map>
#include <optional>
#include <sstream>

#include "base/log.hpp"
#include "base/timed_phase.hpp"
#include "compile/disk_cache.hpp"
#include "gpu/fast_paths.hpp"
#include "hal/process_gate.hpp"
#include "hal/retargeted_device.hpp"
#include "pumice/errors.hpp"

namespace pumice::compile {
namespace {

using FastPathNames = std::vector<std::string>;

/// By URI, so that a process with no disk cache still probes only once. Guarded by `hal::lock_process_tables`.
std::map<std::string, FastPathNames>& findings() {
  static auto* const kFindings = new std::map<std::string, FastPathNames>;  // a device may be opened during exit
  return *kFindings;
}

std::optional<FastPathNames> find_in_process(const DeviceInfo& device) {
  const auto lock = hal::lock_process_tables();
  const auto found = findings().find(device.uri);
  return found == findings().end() ? std::nullopt : std::optional(found->second);
}

// The cache adds the device and the versions of its driver and of Pumice. This is what a URI's options can change.
ContentHash key_of_trials(const Target& target) {
  const auto [m, n, k] = target.fragment.value_or(FragmentShape{});
  const std::string text = fmt::format("{} {} {}x{}x{}", gpu::list_fast_paths(target), target.subgroup_size, m, n, k);
  return hash_of(std::as_bytes(std::span(text)));
}

// An entry has a line for each faulty path. With none it is one empty line, as the cache keeps nothing that is empty.
std::optional<FastPathNames> find_on_disk(const DiskCache& cache, ContentHash key) {
  const std::vector<std::byte> bytes = cache.find(key);
  if (bytes.empty()) return std::nullopt;
  std::istringstream lines(std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  FastPathNames names;
  for (std::string line; std::getline(lines, line) && !line.empty();) names.push_back(line);
  return names;
}

// Gives nothing if the trials decide nothing, and they then run again when the device is next opened.
std::optional<FastPathNames> run_trials(hal::Device& device) {
  const TimedPhase phase("probing the device");
  std::optional<FastPathNames> faulty;
  try {
    faulty = gpu::find_faulty_fast_paths(device);
    if (!faulty) {
      log_message(LogLevel::kWarning, fmt::format("{} ({}) fails on the simplest of kernels; run `pumice check` on it",
                                                  device.info().uri, device.info().name));
    }
  } catch (const DeviceError& error) {
    if (error.reason() != DeviceError::Reason::kOutOfMemory) throw;
    log_message(LogLevel::kDebug, fmt::format("the fast paths could not be tried: {}", error.what()));
  }
  device.trim();  // its statistics are for models and arrays
  device.reset_peak();
  return faulty;
}

FastPathNames recall_or_probe(hal::Device& device) {
  if (std::optional<FastPathNames> known = find_in_process(device.info())) return *std::move(known);
  const DiskCache cache(DiskCache::Shelf::kProbes, device.info());
  const ContentHash key = key_of_trials(device.target());
  std::optional<FastPathNames> faulty = find_on_disk(cache, key);
  if (!faulty) {
    faulty = run_trials(device);
    if (!faulty) return {};
    const std::string entry = fmt::format("{}\n", fmt::join(*faulty, "\n"));
    cache.store(key, std::as_bytes(std::span(entry)));
    cache.trim();
  }
  const auto lock = hal::lock_process_tables();
  return findings()[device.info().uri] = *std::move(faulty);
}

}  // namespace

std::shared_ptr<hal::Device> without_faulty_fast_paths(std::shared_ptr<hal::Device> device) {
  if (device->target().has_host_memory || !device->target().is_probed) return device;
  const FastPathNames faulty = recall_or_probe(*device);
  if (faulty.empty()) return device;
  const DeviceInfo& info = device->info();
  log_message(LogLevel::kWarning, fmt::format("{} ({}, driver {}) fails the trials of these fast paths, which are "
                                              "switched off: {}",
                                              info.uri, info.name, info.driver_version, fmt::join(faulty, ", ")));
  Target target = device->target();
  for (const std::string& name : faulty) gpu::switch_off(name, target);
  return std::make_shared<hal::RetargetedDevice>(std::move(device), target);
}

std::vector<std::string> faulty_fast_paths(const DeviceInfo& device) {
  return find_in_process(device).value_or(FastPathNames());
}

}  // namespace pumice::compile
