// ZIP archives, as far as .npz files and jars use them. The format itself is miniz's business.
#include "cli/zip.hpp"

#define MINIZ_NO_ZLIB_COMPATIBLE_NAMES
#include <miniz/miniz.h>

#include <memory>
#include <set>

#include "base/check.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::cli {
namespace {

constexpr uint64_t kBestDeflateRatio = 1032;

using ArchiveCloser = std::unique_ptr<mz_zip_archive, decltype(&mz_zip_end)>;

const char* last_error(mz_zip_archive& archive) { return mz_zip_get_error_string(mz_zip_get_last_error(&archive)); }

// The name in a member's statistics may be cut short.
std::string member_name(mz_zip_archive& archive, mz_uint index) {
  std::string name(mz_zip_reader_get_filename(&archive, index, nullptr, 0), '\0');
  mz_zip_reader_get_filename(&archive, index, name.data(), name.size());
  name.pop_back();
  return name;
}

ZipMember extract(mz_zip_archive& archive, const mz_zip_archive_file_stat& entry, uint64_t next_start) {
  ZipMember member{.name = member_name(archive, entry.m_file_index)};
  require<InputError>(entry.m_comp_size <= next_start - entry.m_local_header_ofs, "{:?} in it overlaps another member",
                      member.name);
  require<InputError>(entry.m_is_encrypted == 0, "{:?} in it is encrypted", member.name);
  require<InputError>(entry.m_is_supported != 0, "{:?} in it is compressed by method {}, which NumPy does not use",
                      member.name, entry.m_method);
  require<InputError>(entry.m_uncomp_size / kBestDeflateRatio <= entry.m_comp_size, "{:?} in it is damaged",
                      member.name);
  member.bytes.resize(entry.m_uncomp_size);
  if (!mz_zip_reader_extract_to_mem(&archive, entry.m_file_index, member.bytes.data(), member.bytes.size(), 0)) {
    const bool is_changed = mz_zip_peek_last_error(&archive) == MZ_ZIP_CRC_CHECK_FAILED;
    fail<InputError>("{:?} in it is damaged: {}", member.name,
                     is_changed ? "its checksum is wrong" : last_error(archive));
  }
  return member;
}

}  // namespace

bool is_zip(std::span<const std::byte> bytes) {
  return formats::as_text(bytes).starts_with("PK\3\4") || formats::as_text(bytes).starts_with("PK\5\6");
}

std::vector<ZipMember> decode_zip(std::span<const std::byte> bytes) {
  mz_zip_archive archive = {};
  if (!mz_zip_reader_init_mem(&archive, bytes.data(), bytes.size(), 0))
    fail<InputError>("the archive is cut short or damaged: {}", last_error(archive));
  const ArchiveCloser closer(&archive, mz_zip_end);

  // Each member may reach only to the start of the next. Bytes that several shared would be inflated for each.
  std::vector<mz_zip_archive_file_stat> entries(mz_zip_reader_get_num_files(&archive));
  std::set<uint64_t> starts = {bytes.size()};
  for (mz_uint index = 0; index < entries.size(); ++index) {
    mz_zip_archive_file_stat& entry = entries[index];
    require<InputError>(mz_zip_reader_file_stat(&archive, index, &entry) && entry.m_local_header_ofs < bytes.size(),
                        "the archive is damaged");
    require<InputError>(starts.insert(entry.m_local_header_ofs).second, "{:?} in it overlaps another member",
                        member_name(archive, index));
  }
  std::vector<ZipMember> members;
  for (const mz_zip_archive_file_stat& entry : entries)
    members.push_back(extract(archive, entry, *starts.upper_bound(entry.m_local_header_ofs)));
  return members;
}

std::vector<std::byte> encode_zip(const std::vector<ZipMember>& members, Compression compression) {
  const mz_uint level = compression == Compression::kDeflate ? MZ_BEST_SPEED : MZ_NO_COMPRESSION;
  mz_zip_archive archive = {};
  // Always in the 64-bit form, so that small and large archives take the same path.
  bool is_sound = mz_zip_writer_init_heap_v2(&archive, 0, 0, MZ_ZIP_FLAG_WRITE_ZIP64) != 0;
  const ArchiveCloser closer(&archive, mz_zip_end);
  MZ_TIME_T modified = 315'619'200;  // 2 January 1980, so that equal results give equal files
  for (const auto& [name, bytes] : members) {
    is_sound = is_sound && mz_zip_writer_add_mem_ex_v2(&archive, name.c_str(), bytes.data(), bytes.size(), nullptr, 0,
                                                       level, 0, 0, &modified, nullptr, 0, nullptr, 0);
  }
  void* data = nullptr;
  size_t size = 0;
  if (!is_sound || !mz_zip_writer_finalize_heap_archive(&archive, &data, &size))
    fail<Error>("the archive cannot be made: {}", last_error(archive));
  const std::unique_ptr<std::byte, decltype(&mz_free)> owner(static_cast<std::byte*>(data), mz_free);
  return {owner.get(), owner.get() + size};
}

}  // namespace pumice::cli
