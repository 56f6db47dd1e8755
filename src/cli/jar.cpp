// A model inside a jar, together with all that runs it:
//
//   META-INF/MANIFEST.MF              names the program for `java -jar`
//   META-INF/licenses/
//   org/pumice/*.class
//   org/pumice/native/PLATFORM/*      two libraries for each platform
//   org/pumice/models/NAME.pumice
//   org/pumice/models/main            holds "NAME.pumice", for that program
#include "cli/jar.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "base/check.hpp"
#include "base/files.hpp"
#include "base/replace_file.hpp"
#include "base/system.hpp"
#include "cli/reading.hpp"
#include "cli/tensor_files.hpp"
#include "cli/zip.hpp"
#include "formats/tensors/bytes.hpp"
#include "model/saving.hpp"
#include "pumice/pumice.h"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;
using Jar = std::vector<ZipMember>;

constexpr const char* kManifestFile = "META-INF/MANIFEST.MF";
constexpr const char* kLicenseFolder = "META-INF/licenses/";
constexpr const char* kNativeFolder = "org/pumice/native/";
constexpr const char* kModelFolder = "org/pumice/models/";

// From Java 24 on, a program that loads a library without Enable-Native-Access is warned.
constexpr std::string_view kManifest =
    "Manifest-Version: 1.0\r\n"
    "Implementation-Version: {}\r\n"
    "Main-Class: org.pumice.Launcher\r\n"
    "Enable-Native-Access: ALL-UNNAMED\r\n"
    "\r\n";

std::vector<std::byte> copy_of(std::span<const std::byte> bytes) { return {bytes.begin(), bytes.end()}; }

ZipMember text_member(std::string name, std::string_view text) {
  return {std::move(name), copy_of(std::as_bytes(std::span(text)))};
}

/// Empty if the jar has no such attribute.
std::string manifest_attribute(const Jar& jar, std::string_view key) {
  const auto manifest = std::ranges::find(jar, kManifestFile, &ZipMember::name);
  if (manifest == jar.end()) return "";
  const std::string_view text = formats::as_text(manifest->bytes);
  const std::string start = fmt::format("\n{}: ", key);
  if (text.find(start) == std::string_view::npos) return "";
  const std::string_view rest = text.substr(text.find(start) + start.size());
  return std::string(rest.substr(0, rest.find_first_of("\r\n")));
}

/// An installed Pumice has the folder, and one that has only been built does not.
void add_licenses(Jar& jar, const fs::path& folder) {
  std::error_code absent;
  for (const fs::path& file : std::set<fs::path>(fs::recursive_directory_iterator(folder, absent), {})) {
    if (!fs::is_regular_file(file)) continue;
    // lexically_relative gives nothing for a path in Windows' extended form.
    std::string name = os::to_text(file).substr(os::to_text(folder).size() + 1);
    std::ranges::replace(name, '\\', '/');
    jar.push_back({kLicenseFolder + name, read_file(file, copy_of)});
  }
}

Jar installed_runtime() {
  const fs::path library = os::openable(os::file_of(pumice_version()));
  const fs::path classes = library.parent_path() / "pumice-classes.jar";
  require<UnsupportedError>(fs::exists(classes),
                            "this Pumice was built without its Java parts; name a jar of Pumice {} with --runtime",
                            pumice_version());
  Jar jar = read_file(classes, decode_zip);
  const std::string folder = kNativeFolder + manifest_attribute(jar, "Pumice-Platform") + "/";
  fs::path glue = library;
  glue.replace_filename(library.stem().concat("_jni").concat(library.extension().native()));
  for (const fs::path& file : {library, glue})
    jar.push_back({folder + os::to_text(file.filename()), read_file(file, copy_of)});
  add_licenses(jar, library.parent_path().parent_path() / "share" / "pumice" / "licenses");
  return jar;
}

Jar runtime_in(const fs::path& path) {
  Jar jar = read_file(path, decode_zip);
  const auto is_library = [](const ZipMember& member) { return member.name.starts_with(kNativeFolder); };
  require<InputError>(std::ranges::any_of(jar, is_library), "{:?} is not a jar of Pumice with its libraries inside",
                      os::to_text(path));
  // Another release may be unable to read the module, and only the jar's users would find out.
  const std::string version = manifest_attribute(jar, "Implementation-Version");
  require<InputError>(version == pumice_version(), "{:?} is of Pumice {:?}, but this command is of {:?}",
                      os::to_text(path), version, pumice_version());
  return jar;
}

ZipMember module_member(const Model& model, std::string name) {
  const model::Pickle pickled = model::pickle(model);
  ZipMember member = {std::move(name), std::vector<std::byte>(pickled.size)};
  pickled.copy_to(member.bytes.data());
  return member;
}

}  // namespace

void write_jar(const Model& model, const fs::path& output, std::string name, const fs::path& runtime) {
  if (name.empty()) name = os::to_text(output.stem());
  require<InputError>(archive_name(name) == name, "{:?} cannot name a file in a jar; choose another with --name", name);
  std::error_code absent;
  require<InputError>(!fs::equivalent(os::openable(output), os::openable(runtime), absent),
                      "{:?} is the runtime itself; name another file to write to", os::to_text(output));

  // Those who read a jar as a stream look for its manifest at the start.
  Jar jar = {text_member(kManifestFile, fmt::format(kManifest, pumice_version()))};
  for (ZipMember& member : runtime.empty() ? installed_runtime() : runtime_in(runtime)) {
    const bool is_code = member.name.starts_with("org/") && !member.name.starts_with(kModelFolder);
    if (is_code || member.name.starts_with(kLicenseFolder)) jar.push_back(std::move(member));
  }
  // A stream can read only members that are deflated, and miniz would not deflate a bare name of under four bytes.
  const std::string file = name + ".pumice";
  jar.push_back(text_member(std::string(kModelFolder) + "main", file));
  jar.push_back(module_member(model, kModelFolder + file));
  const std::vector<std::byte> archive = encode_zip(jar, Compression::kDeflate);
  replace_file(output, std::array{std::span(archive)});
}

}  // namespace pumice::cli
