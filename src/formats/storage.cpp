// The bytes of a model: its own file or copy, and the external data beside it.
#include "formats/storage.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/files.hpp"

namespace pumice::formats {
namespace {

namespace fs = std::filesystem;

// For all the files of one model. Beyond this, a copy would show in the time and the memory that loading takes.
constexpr size_t kMaxCopiedBytes = size_t{32} << 20;

SharedBytes copy_of(std::span<const std::byte> bytes) {
  const auto copy = std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end());
  return {*copy, copy};
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  const fs::path whole = folder.has_filename() ? folder : folder.parent_path();
  return std::mismatch(whole.begin(), whole.end(), file.begin(), file.end()).first == whole.end();
}

}  // namespace

Storage::Storage(const fs::path& path) : path_(path), model_(open(path, "the model")) {}

Storage::Storage(std::span<const std::byte> bytes) : model_(copy_of(bytes)) {}

Storage Storage::part(SharedBytes model, std::map<std::string, SharedBytes> externals) {
  Storage inner(std::move(model));
  inner.externals_ = std::move(externals);
  return inner;
}

SharedBytes Storage::external(const std::string& location) {
  if (const auto known = externals_.find(location); known != externals_.end()) return known->second;
  require<ModelError>(!path_.empty(), "its data is in the file {:?}, so the model must be loaded by its path",
                      location);
  const fs::path relative = os::to_path(location).lexically_normal();
  const bool leads_down = !relative.empty() && !relative.has_root_path() && *relative.begin() != "..";
  require<ModelError>(location.find('\0') == std::string::npos && leads_down,
                      "its data is in {:?}, which is outside the model's folder", location);
  try {
    const fs::path folder = os::resolve(path_.has_parent_path() ? path_.parent_path() : ".");
    const fs::path file = os::resolve(folder / relative);
    // In a Hugging Face cache, the model and its data are both links into one other folder.
    require<ModelError>(is_inside(file, folder) || file.parent_path() == os::resolve(path_).parent_path(),
                        "its data is in {:?}, which is a link that leaves the model's folder", location);
    return externals_[location] = open(file, "its data in");
  } catch (const std::system_error& error) {
    fail<ModelError>("cannot read its data in {:?}: {}", location, error.code().message());
  }
}

SharedBytes Storage::sibling(const std::string& name) {
  if (const auto known = externals_.find(name); known != externals_.end()) return known->second;
  require<ModelError>(!path_.empty(), "it needs the file {:.200?}, and so must be loaded by its path", name);
  require<ModelError>(name.find_first_of(std::string_view("/\\:\0", 4)) == std::string::npos,
                      "it names the file {:.200?}, which is not in its folder", name);
  return open(path_.parent_path() / os::to_path(name), "the file");
}

bool Storage::has_sibling(const std::string& name) const {
  if (path_.empty()) return externals_.contains(name);
  std::error_code ignored;
  return fs::exists(fs::symlink_status(os::openable(path_.parent_path() / os::to_path(name)), ignored));
}

std::string Storage::description() const {
  return path_.empty() ? "the data" : fmt::format("{:?}", os::to_text(path_));
}

SourceFiles Storage::read(const std::function<void()>& parse) const {
  files_->all.while_unchanged(parse);
  files_->being_read.clear();
  return files_->all;
}

SharedBytes Storage::open(const fs::path& path, std::string_view role) {
  if (const auto known = opened_.find(path); known != opened_.end()) return known->second;
  std::shared_ptr<const MappedFile> file;
  try {
    file = std::make_shared<const MappedFile>(path);
  } catch (const std::system_error& error) {
    std::string cause = error.code().message();
    if (error.code() == std::errc::is_a_directory) cause = "it is a folder, not a file";
    if (error.code() == std::errc::invalid_seek) cause = "it is not a regular file";
    fail<ModelError>("cannot read {} {:?}: {}", role, os::to_text(path), cause);
  }
  files_->all.add(path, file);
  files_->being_read.push_back(file);
  const std::span<const std::byte> bytes = file->bytes();
  if (copied_bytes_ + bytes.size() > kMaxCopiedBytes)
    return opened_[path] = {bytes, file, Literal::Backing::kMappedFile};
  copied_bytes_ += bytes.size();
  const MappedFile::Guard guard;
  return opened_[path] = copy_of(bytes);
}

}  // namespace pumice::formats
