// The bytes of a model: its own file or copy, and the external data beside it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/literal.hpp"
#include "graph/source_files.hpp"

namespace pumice::formats {

/// Bytes, and what keeps them alive.
struct SharedBytes {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
  Literal::Backing backing = Literal::Backing::kMemory;
};

/// Files are copied into memory while they are small, which frees the model from them. The others stay mapped.
class Storage {
 public:
  explicit Storage(const std::filesystem::path& path);
  /// Copies the bytes.
  explicit Storage(std::span<const std::byte> bytes);
  explicit Storage(SharedBytes bytes) : model_(std::move(bytes)) {}

  /// A model that lies inside another file, together with its external data.
  static Storage part(SharedBytes model, std::map<std::string, SharedBytes> externals);

  const SharedBytes& model() const { return model_; }
  /// The file that a tensor names. Throws ModelError if it cannot be read, or is not in the model's folder.
  SharedBytes external(const std::string& location);
  /// A file of this name in the model's folder, wherever a link may lead. Throws ModelError if it cannot be read.
  SharedBytes sibling(const std::string& name);
  bool has_sibling(const std::string& name) const;
  /// The external files that have been asked for, by location.
  const std::map<std::string, SharedBytes>& externals() const { return externals_; }

  const std::filesystem::path& path() const { return path_; }
  /// For messages: the quoted path, or "the data".
  std::string description() const;

  /// Runs `parse`, which reads this storage or a copy of it, and gives all the files that were opened. Throws
  /// ModelError if one of them was written to meanwhile.
  SourceFiles read(const std::function<void()>& parse) const;

 private:
  struct Files {
    SourceFiles all;
    std::vector<std::shared_ptr<const MappedFile>> being_read;
  };

  SharedBytes open(const std::filesystem::path& path, std::string_view role);

  std::filesystem::path path_;  // empty for a model in memory
  std::shared_ptr<Files> files_ = std::make_shared<Files>();
  std::map<std::filesystem::path, SharedBytes> opened_;
  size_t copied_bytes_ = 0;
  SharedBytes model_;
  std::map<std::string, SharedBytes> externals_;
};

}  // namespace pumice::formats
