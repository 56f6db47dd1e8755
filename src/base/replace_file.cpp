// Writing a file so that a reader, or a crash, finds the old one or the new one, whole.
#include "base/replace_file.hpp"

#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "base/check.hpp"
#include "base/files.hpp"

namespace pumice {
namespace {

namespace fs = std::filesystem;
using Parts = std::span<const std::span<const std::byte>>;

void write_in_place(const fs::path& path, Parts parts) {
  std::ofstream file(path, std::ios::binary);
  for (const auto part : parts) file.write(reinterpret_cast<const char*>(part.data()), std::ssize(part));
  file.close();
  if (!file) throw std::system_error(errno, std::generic_category());
}

}  // namespace

void replace_file(const fs::path& path, Parts parts, const std::function<void()>& confirm) try {
  const fs::file_status old = fs::status(os::openable(path));
  if (fs::exists(old) && !fs::is_regular_file(old)) return write_in_place(path, parts);
  const fs::path target = os::resolve(path);
  const fs::path fresh = target.parent_path() / fmt::format(".pumice-{:08x}", std::random_device()());
  std::error_code ignored;
  try {
    os::write_new_file(fresh, parts);
    if (confirm) confirm();
    if (fs::exists(old)) fs::permissions(fresh, old.permissions(), ignored);
    os::rename_over(fresh, target);
  } catch (...) {
    fs::remove(fresh, ignored);
    throw;
  }
} catch (const std::system_error& error) {
  fail<Error>("cannot write {:?}: {}", os::to_text(path), error.code().message());
}

void replace_file(const fs::path& path, std::string_view contents) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(contents));
  replace_file(path, Parts(&bytes, 1));
}

}  // namespace pumice
