// Results that are slow to make, kept from process to process in the user's cache folder.
#include "compile/disk_cache.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <random>

#include "base/check.hpp"
#include "base/files.hpp"
#include "base/integers.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "hal/options.hpp"

namespace pumice::compile {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kDefaultMegabytes = 512;
constexpr uint64_t kTuningShare = 16;  // one part in this many
constexpr uint64_t kProbesShare = 256;
constexpr uint64_t kBlockBytes = 4096;                 // what even the smallest file takes
constexpr std::string_view kEnding = ".pumice-cache";  // no file without it is ever removed

using Checksum = std::array<uint64_t, 2>;

// It covers the name too, so that no file can pass for another.
Checksum checksum_of(ContentHash name, std::span<const std::byte> value) {
  const ContentHash hash = hash_of(value);
  return {hash.first ^ name.first, hash.second ^ name.second};
}

// Empty if the user has none.
fs::path cache_folder() {
  fs::path chosen = os::to_path(os::environment_variable("PUMICE_CACHE_DIR"));
  if (!chosen.empty()) return chosen;
  const fs::path caches = os::cache_folder();
  return caches.empty() ? caches : caches / "pumice";
}

uint64_t cache_limit_bytes() {
  const std::string text = os::environment_variable("PUMICE_CACHE_MB");
  const char* const end = text.data() + text.size();
  uint32_t megabytes = kDefaultMegabytes;
  const auto [stop, error] = std::from_chars(text.data(), end, megabytes);
  require<InputError>(text.empty() || (error == std::errc() && stop == end),
                      "PUMICE_CACHE_MB is {:?}, which is not a number of megabytes", text);
  return uint64_t{megabytes} << 20;
}

}  // namespace

DiskCache::DiskCache(Shelf shelf, const DeviceInfo& device) {
  if (device.type == "cpu") return;  // which builds nothing
  const uint64_t limit = cache_limit_bytes();
  const fs::path root = cache_folder();
  if (limit == 0 || root.empty()) return;
  const uint64_t tuning = limit / kTuningShare;
  const uint64_t probes = limit / kProbesShare;
  const std::array shelves = {std::pair("pipelines", limit - tuning - probes), std::pair("tuning", tuning),
                              std::pair("probes", probes)};
  const auto& [name, share] = shelves.at(static_cast<size_t>(shelf));
  folder_ = root / name;
  limit_bytes_ = share;
  owner_ = fmt::format("{:?} {:?} {:?} {}", device.vendor, device.name, device.driver_version, PUMICE_VERSION);
}

ContentHash DiskCache::qualify(ContentHash key) const {
  const std::string text = fmt::format("{} {} {}", owner_, key.first, key.second);
  return hash_of(std::as_bytes(std::span(text)));
}

fs::path DiskCache::path_of(ContentHash name) const {
  return folder_ / fmt::format("{:016x}{:016x}{}", name.first, name.second, kEnding);
}

std::vector<std::byte> DiskCache::find(ContentHash key) const {
  if (!is_on()) return {};
  const ContentHash name = qualify(key);
  const fs::path path = path_of(name);
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);  // which fails for all but a regular file
  if (error || size <= sizeof(Checksum) || size > limit_bytes_) return {};
  Checksum checksum{};
  std::vector<std::byte> value(size - sizeof checksum);
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(checksum.data()), sizeof checksum);
  file.read(reinterpret_cast<char*>(value.data()), std::ssize(value));
  if (!file || checksum != checksum_of(name, value)) return {};
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return value;
}

void DiskCache::store(ContentHash key, std::span<const std::byte> value) const {
  if (!is_on() || value.empty()) return;
  std::error_code error;
  // Pipelines are machine code, so nobody else may put any there.
  if (fs::create_directories(folder_, error)) fs::permissions(folder_, fs::perms::owner_all, error);
  const ContentHash name = qualify(key);
  const Checksum checksum = checksum_of(name, value);
  const fs::path partial = folder_ / fmt::format("{:08x}{}", std::random_device()(), kEnding);
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(checksum.data()), sizeof checksum);
  file.write(reinterpret_cast<const char*>(value.data()), std::ssize(value));
  file.close();
  if (file) fs::rename(partial, path_of(name), error);
  if (file && !error) return;
  fs::remove(partial, error);
  log_message(LogLevel::kDebug, fmt::format("cannot write to the cache in {:?}", os::to_text(folder_)));
}

void DiskCache::trim() const {
  if (!is_on()) return;
  struct Entry {
    fs::file_time_type used;
    uint64_t bytes;
    fs::path name;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; !error && file != end; file.increment(error)) {
    if (file->path().extension() != kEnding) continue;
    std::error_code gone;  // another process may be trimming too
    const uint64_t bytes = file->file_size(gone);
    if (!gone)
      entries.push_back({file->last_write_time(gone), round_up(bytes + 1, kBlockBytes), file->path().filename()});
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  uint64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > limit_bytes_) fs::remove(folder_ / entry.name, error);
  }
}

}  // namespace pumice::compile
