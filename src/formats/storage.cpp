// The bytes of a model: its own file or copy, and the external data beside it.
#include "formats/storage.hpp"

#include "base/check.hpp"
#include "graph/source.hpp"

namespace pumice::formats {
namespace {

namespace fs = std::filesystem;

bool is_inside(const fs::path& file, const fs::path& folder) {
  const fs::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace

Storage::Storage(const fs::path& path) : path_(path), model_(map(path, "the model")) {}

Storage::Storage(std::span<const std::byte> bytes) {
  const auto copy = std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end());
  model_ = {*copy, copy};
}

Storage Storage::part(SharedBytes model, std::map<std::string, SharedBytes> externals) const {
  Storage inner(std::move(model));
  inner.files_ = files_;
  inner.externals_ = std::move(externals);
  return inner;
}

SharedBytes Storage::external(const std::string& location) {
  if (const auto known = externals_.find(location); known != externals_.end()) return known->second;
  require<ModelError>(!path_.empty(), "its data is in the file {:?}, so the model must be loaded by its path",
                      location);
  const fs::path relative = fs::path(location).lexically_normal();
  require<ModelError>(location.find('\0') == std::string::npos && is_inside(relative, "."),
                      "its data is in {:?}, which is outside the model's folder", location);
  try {
    const fs::path folder = fs::canonical(fs::absolute(path_).parent_path());
    const fs::path file = fs::weakly_canonical(folder / relative);
    // In a Hugging Face cache, the model and its data are both links into one other folder.
    require<ModelError>(is_inside(file, folder) || file.parent_path() == fs::canonical(path_).parent_path(),
                        "its data is in {:?}, which is a link that leaves the model's folder", location);
    return externals_[location] = map(file, "its data in");
  } catch (const fs::filesystem_error& error) {
    fail<ModelError>("cannot read its data in {:?}: {}", location, error.code().message());
  }
}

std::string Storage::description() const { return path_.empty() ? "the data" : fmt::format("{:?}", path_.string()); }

void Storage::require_unchanged() const {
  for (const auto& [path, file] : files_) {
    require<SourceChanged>(!file->has_changed(), "{:?} has changed since the model was loaded; load it again",
                           path.string());
  }
}

SharedBytes Storage::map(const fs::path& path, std::string_view role) {
  std::shared_ptr<const MappedFile>& file = files_[path];
  try {
    if (!file) file = std::make_shared<const MappedFile>(path);
  } catch (const std::system_error& error) {
    std::string cause = error.code().message();
    if (error.code() == std::errc::is_a_directory) cause = "it is a folder, not a file";
    if (error.code() == std::errc::invalid_seek) cause = "it is not a regular file";
    fail<ModelError>("cannot read {} {:?}: {}", role, path.string(), cause);
  }
  return {file->bytes(), file, Literal::Backing::kMappedFile};
}

}  // namespace pumice::formats
