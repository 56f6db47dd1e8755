// Writing, replacing and mapping files, under the names that users give them.
#include "base/files.hpp"

#include <gtest/gtest.h>

#include <random>

#include "../environment.hpp"
#include "base/mapped_file.hpp"
#include "base/replace_file.hpp"
#include "base/system.hpp"
#include "pumice/errors.hpp"

namespace pumice {
namespace {

namespace fs = std::filesystem;

class Files : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder); }
  void TearDown() override { fs::remove_all(folder); }

  int64_t file_count() const { return std::distance(fs::directory_iterator(folder), {}); }

  const fs::path folder = fs::temp_directory_path() / ("pumice-files-" + std::to_string(std::random_device()()));
};

std::string contents(const MappedFile& file) {
  return {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()};
}

std::error_code error_of_mapping(const fs::path& path) {
  try {
    const MappedFile file(path);
  } catch (const std::system_error& error) {
    return error.code();
  }
  return {};
}

TEST_F(Files, ANameMayBeInAnyScript) {
  const std::string name = "mod\u00e8le \u6a21\u578b \U0001F30B";
  replace_file(folder / os::to_path(name), "bytes");
  EXPECT_EQ(os::to_text(fs::directory_iterator(folder)->path().filename()), name);
  EXPECT_EQ(contents(MappedFile(folder / os::to_path(name))), "bytes");
}

TEST_F(Files, APathMayBeLongerThan260Characters) {
  fs::path deep = folder;
  for (int level = 0; level < 4; ++level) fs::create_directory(os::openable(deep /= std::string(100, 'x')));
  for (const char* text : {"first", "second"}) {
    replace_file(deep / "file", text);
    EXPECT_EQ(contents(MappedFile(deep / "file")), text);
  }
  EXPECT_EQ(os::resolve(deep / "file"), os::resolve(deep.parent_path()) / deep.filename() / "file");
  EXPECT_EQ(os::to_text(os::openable(deep)), os::to_text(deep));
  // MinGW's remove_all cannot list so deep a folder.
  for (deep /= "file"; deep != folder; deep = deep.parent_path()) fs::remove(os::openable(deep));
}

TEST_F(Files, AMappedFileCanBeReplacedAndKeepsItsContents) {
  replace_file(folder / "file", "old");
  {
    const MappedFile old(folder / "file");
    replace_file(folder / "file", "newer");
    EXPECT_EQ(contents(old), "old");
    EXPECT_FALSE(old.has_changed());
    EXPECT_EQ(contents(MappedFile(folder / "file")), "newer");
  }
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Files, AWriteThatIsGivenUpLeavesTheOldFileAlone) {
  replace_file(folder / "file", "old");
  EXPECT_THROW(replace_file(folder / "file", {}, [] { throw InputError("no"); }), InputError);
  EXPECT_EQ(contents(MappedFile(folder / "file")), "old");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Files, WhatCannotBeOpenedSaysWhy) {
  EXPECT_EQ(error_of_mapping(folder / "absent"), std::errc::no_such_file_or_directory);
  EXPECT_EQ(error_of_mapping(folder / "absent/too"), std::errc::no_such_file_or_directory);
  EXPECT_EQ(error_of_mapping(folder), std::errc::is_a_directory);
  EXPECT_THROW(replace_file(folder / "absent/file", "text"), Error);
  EXPECT_THROW(replace_file(folder, "text"), Error);
}

TEST(System, ReadsAVariableOfAnyLength) {
  for (const size_t length : {1000, 260, 259, 0}) {
    set_environment_variable("PUMICE_TEST_VARIABLE", std::string(length, 'v'));
    EXPECT_EQ(os::environment_variable("PUMICE_TEST_VARIABLE"), std::string(length, 'v'));
  }
}

TEST(System, NamesTheFileOfItsOwnCode) {
  EXPECT_EQ(os::file_of(reinterpret_cast<const void*>(&contents)).stem(), "base_test");
}

}  // namespace
}  // namespace pumice
