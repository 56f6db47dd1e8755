// The files that a model came from, and how their bytes are read although another process may write to them.
#include "graph/source_files.hpp"

#include <algorithm>
#include <functional>

#include "base/check.hpp"
#include "base/files.hpp"
#include "graph/source.hpp"

namespace pumice {

void SourceFiles::add(std::filesystem::path path, const std::shared_ptr<const MappedFile>& file) {
  files_.push_back({std::move(path), file});
}

std::vector<std::filesystem::path> SourceFiles::paths() const {
  std::vector<std::filesystem::path> paths;
  for (const File& file : files_) paths.push_back(file.path);
  return paths;
}

bool SourceFiles::is_any_mapped() const {
  return std::ranges::any_of(files_, [](const File& file) { return !file.mapping.expired(); });
}

void SourceFiles::require_unchanged() const {
  for (const File& file : files_) {
    const std::shared_ptr<const MappedFile> mapping = file.mapping.lock();
    if (mapping && mapping->has_changed())
      fail<SourceChanged>("{:?} has changed since it was opened; load it again", os::to_text(file.path));
  }
}

bool SourceFiles::holds(const Literal& literal) const {
  const std::byte* start = (literal.packed() != nullptr ? *literal.packed() : literal).bytes().data();
  return std::ranges::any_of(files_, [&](const File& file) {
    const std::shared_ptr<const MappedFile> mapping = file.mapping.lock();
    if (!mapping) return false;
    const std::span<const std::byte> bytes = mapping->bytes();
    return !std::less()(start, bytes.data()) && std::less()(start, bytes.data() + bytes.size());
  });
}

Literal SourceFiles::detached(const Literal& literal) const {
  if (!holds(literal)) return literal;
  return while_unchanged([&] {
    Literal copy(literal.dtype(), literal.shape(), {literal.bytes().begin(), literal.bytes().end()});
    literal.release_pages();
    return copy;
  });
}

}  // namespace pumice
