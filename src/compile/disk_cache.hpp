// Results that are slow to make, kept from process to process in the user's cache folder.
//
// Each entry is a file of its own that appears whole, by a rename, and carries a checksum. So processes need no lock,
// and whatever goes wrong with a file or the folder is only a miss.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "compile/content_hash.hpp"
#include "pumice/device.hpp"

namespace pumice::compile {

/// One device's view of one shelf. Safe to use from several threads.
class DiskCache {
 public:
  /// Each has its own share of the space, so that pipelines never push out the results of tuning.
  enum class Shelf : uint8_t { kPipelines, kTuning, kProbes };

  DiskCache(Shelf shelf, const DeviceInfo& device);

  bool is_on() const { return !folder_.empty(); }
  /// Empty if there is no such entry.
  std::vector<std::byte> find(ContentHash key) const;
  void store(ContentHash key, std::span<const std::byte> value) const;
  /// Removes the entries that were used longest ago, until the shelf is within its share. Call it after storing.
  void trim() const;

 private:
  ContentHash qualify(ContentHash key) const;
  std::filesystem::path path_of(ContentHash name) const;

  std::filesystem::path folder_;
  uint64_t limit_bytes_ = 0;
  std::string owner_;  // the device, its driver, and the version of Pumice
};

}  // namespace pumice::compile
