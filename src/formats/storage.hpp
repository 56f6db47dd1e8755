// The bytes of a model: its own file or copy, and the external data beside it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/mapped_file.hpp"
#include "graph/literal.hpp"

namespace pumice::formats {

/// Bytes, and what keeps them alive.
struct SharedBytes {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
  Literal::Backing backing = Literal::Backing::kMemory;
};

class Storage {
 public:
  explicit Storage(const std::filesystem::path& path);
  /// Copies the bytes.
  explicit Storage(std::span<const std::byte> bytes);
  explicit Storage(SharedBytes bytes) : model_(std::move(bytes)) {}

  /// A model that lies inside this one's file, together with its external data.
  Storage part(SharedBytes model, std::map<std::string, SharedBytes> externals) const;

  const SharedBytes& model() const { return model_; }
  /// The file that a tensor names. Throws ModelError if it cannot be read, or is not in the model's folder.
  SharedBytes external(const std::string& location);
  /// Those that have been asked for, by location.
  const std::map<std::string, SharedBytes>& externals() const { return externals_; }

  const std::filesystem::path& path() const { return path_; }
  /// For messages: the quoted path, or "the data".
  std::string description() const;

  /// Throws ModelError if one of the files was written to since it was mapped.
  void require_unchanged() const;

 private:
  SharedBytes map(const std::filesystem::path& path, std::string_view role);

  std::filesystem::path path_;  // empty for a model in memory
  std::map<std::filesystem::path, std::shared_ptr<const MappedFile>> files_;
  SharedBytes model_;
  std::map<std::string, SharedBytes> externals_;
};

}  // namespace pumice::formats
