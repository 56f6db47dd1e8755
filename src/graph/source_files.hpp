// The files that a model came from, and how their bytes are read although another process may write to them.
#pragma once

#include <filesystem>
#include <memory>
#include <type_traits>
#include <vector>

#include "base/mapped_file.hpp"
#include "graph/literal.hpp"

namespace pumice {

/// Large weights are not held in memory beside their packed copies, but stay in their mapped files. So all code that
/// may read the elements of a source's literals runs inside `while_unchanged`, and keeps nothing until that returns.
class SourceFiles {
 public:
  /// The file is watched for as long as something else keeps it mapped.
  void add(std::filesystem::path path, const std::shared_ptr<const MappedFile>& file);
  std::vector<std::filesystem::path> paths() const;

  /// Throws SourceChanged if a file that is still mapped has been written to.
  void require_unchanged() const;

  /// Gives what `read` gives, or throws SourceChanged if a file was written to before it ended.
  auto while_unchanged(const auto& read) const {
    if (!is_any_mapped()) return read();
    const MappedFile::Guard guard;
    require_unchanged();
    try {
      if constexpr (std::is_void_v<decltype(read())>) {
        read();
        require_unchanged();
      } else {
        auto result = read();
        require_unchanged();
        return result;
      }
    } catch (const std::exception&) {
      require_unchanged();  // which would be the real cause
      throw;
    }
  }

  /// Whether the elements lie in one of the files.
  bool holds(const Literal& literal) const;
  /// The same elements, to be read at any time: a copy if they lie in one of the files.
  Literal detached(const Literal& literal) const;

 private:
  struct File {
    std::filesystem::path path;
    std::weak_ptr<const MappedFile> mapping;
  };

  bool is_any_mapped() const;

  std::vector<File> files_;
};

}  // namespace pumice
