// ZIP archives, as far as .npz files use them: stored or deflated members, of any size.
#include "formats/tensors/zip.hpp"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <set>
#include <string_view>

#include "formats/tensors/bytes.hpp"

namespace pumice::formats {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kEnd64 = "PK\6\6";
constexpr std::string_view kEnd64Locator = "PK\6\7";
constexpr size_t kLocatorBytes = 20;

constexpr uint16_t kStored = 0;
constexpr uint16_t kDeflated = 8;
constexpr uint16_t kEncryptedFlag = 1;
constexpr uint16_t kUtf8Flag = 1 << 11;
constexpr uint16_t kZip64Version = 45;
constexpr uint16_t kZip64Field = 1;
constexpr uint32_t kInZip64Field = UINT32_MAX;  // stands for a size or an offset that is in that field
constexpr uint16_t kFirstOfJanuary1980 = 33;
constexpr uint64_t kBestDeflateRatio = 1032;

struct Entry {
  std::string name;
  uint16_t flags = 0;
  uint16_t method = 0;
  uint32_t checksum = 0;
  uint64_t packed_size = 0;
  uint64_t size = 0;
  uint64_t offset = 0;
};

uint32_t checksum_of(std::span<const std::byte> bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// Steps over a record's signature and its next `skipped` bytes.
void enter(ByteReader& reader, std::string_view signature, size_t skipped) {
  require<InputError>(as_text(reader.take(signature.size())) == signature, "the archive is damaged");
  reader.take(skipped);
}

struct Directory {
  uint64_t count;
  uint64_t offset;
};

Directory find_directory(std::span<const std::byte> archive) {
  const size_t end = as_text(archive).rfind(kEnd);
  require<InputError>(end != std::string_view::npos, "the archive is cut short");
  if (end >= kLocatorBytes && as_text(archive).substr(end - kLocatorBytes).starts_with(kEnd64Locator)) {
    ByteReader record(archive, ByteReader(archive, end - kLocatorBytes + 8).read<uint64_t>());
    enter(record, kEnd64, 28);
    const auto count = record.read<uint64_t>();
    record.take(8);
    return {.count = count, .offset = record.read<uint64_t>()};
  }
  return {.count = ByteReader(archive, end + 10).read<uint16_t>(),
          .offset = ByteReader(archive, end + 16).read<uint32_t>()};
}

void read_large_values(ByteReader fields, Entry& entry) {
  while (!fields.rest().empty()) {
    const auto kind = fields.read<uint16_t>();
    ByteReader field(fields.take(fields.read<uint16_t>()));
    if (kind != kZip64Field) continue;
    for (uint64_t* value : {&entry.size, &entry.packed_size, &entry.offset}) {
      if (*value == kInZip64Field) *value = field.read<uint64_t>();
    }
  }
}

Entry read_entry(ByteReader& directory) {
  Entry entry;
  enter(directory, kDirectoryEntry, 4);  // versions
  entry.flags = directory.read<uint16_t>();
  entry.method = directory.read<uint16_t>();
  directory.take(4);  // time and date
  entry.checksum = directory.read<uint32_t>();
  entry.packed_size = directory.read<uint32_t>();
  entry.size = directory.read<uint32_t>();
  const auto name_bytes = directory.read<uint16_t>();
  const auto field_bytes = directory.read<uint16_t>();
  const auto comment_bytes = directory.read<uint16_t>();
  directory.take(8);  // disk and attributes
  entry.offset = directory.read<uint32_t>();
  entry.name = as_text(directory.take(name_bytes));
  read_large_values(ByteReader(directory.take(field_bytes)), entry);
  directory.take(comment_bytes);
  return entry;
}

std::vector<std::byte> inflate_all(std::span<const std::byte> packed, uint64_t size) {
  require<InputError>(size / kBestDeflateRatio <= packed.size(), "the archive is damaged");
  std::vector<std::byte> bytes(size + 1);  // room for one more, so that a longer stream shows
  z_stream stream = {.next_in = reinterpret_cast<const Bytef*>(packed.data()),
                     .next_out = reinterpret_cast<Bytef*>(bytes.data())};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  int status = Z_OK;
  while (status == Z_OK) {  // zlib takes 4 GiB at a time
    stream.avail_in = std::min<uint64_t>(packed.size() - stream.total_in, UINT32_MAX);
    stream.avail_out = std::min<uint64_t>(bytes.size() - stream.total_out, UINT32_MAX);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  bytes.resize(stream.total_out);
  inflateEnd(&stream);
  require<InputError>(status == Z_STREAM_END, "the archive is damaged");
  return bytes;
}

std::span<const std::byte> packed_bytes_of(std::span<const std::byte> archive, const Entry& entry) {
  ByteReader reader(archive, entry.offset);
  enter(reader, kLocalHeader, 22);
  const size_t name_bytes = reader.read<uint16_t>();
  reader.take(name_bytes + reader.read<uint16_t>());
  return reader.take(entry.packed_size);
}

ZipMember extract(std::span<const std::byte> packed, const Entry& entry) {
  require<InputError>((entry.flags & kEncryptedFlag) == 0, "{:?} in it is encrypted", entry.name);
  require<InputError>(entry.method == kStored || entry.method == kDeflated,
                      "{:?} in it is compressed by method {}, which NumPy does not use", entry.name, entry.method);
  std::vector<std::byte> bytes =
      entry.method == kStored ? std::vector(packed.begin(), packed.end()) : inflate_all(packed, entry.size);
  require<InputError>(bytes.size() == entry.size && checksum_of(bytes) == entry.checksum,
                      "{:?} in it is damaged: its checksum is wrong", entry.name);
  return {.name = entry.name, .bytes = std::move(bytes)};
}

/// The fields that a member's own header and its directory entry share, up to the length of the extra fields.
void write_description(ByteWriter& writer, const ZipMember& member, uint32_t checksum, uint16_t field_bytes) {
  writer.write<uint16_t>(kZip64Version).write<uint16_t>(kUtf8Flag).write<uint16_t>(kStored);
  writer.write<uint16_t>(0).write<uint16_t>(kFirstOfJanuary1980).write<uint32_t>(checksum);
  writer.write<uint32_t>(kInZip64Field).write<uint32_t>(kInZip64Field);
  writer.write<uint16_t>(member.name.size()).write<uint16_t>(field_bytes);
}

void write_end(ByteWriter& writer, uint64_t count, uint64_t directory_offset) {
  const uint64_t end = writer.size();
  writer.text(kEnd64).write<uint64_t>(44).write<uint16_t>(kZip64Version).write<uint16_t>(kZip64Version);
  writer.write<uint64_t>(0).write<uint64_t>(count).write<uint64_t>(count);
  writer.write<uint64_t>(end - directory_offset).write<uint64_t>(directory_offset);
  writer.text(kEnd64Locator).write<uint32_t>(0).write<uint64_t>(end).write<uint32_t>(1);
  writer.text(kEnd).write<uint32_t>(0).write<uint16_t>(UINT16_MAX).write<uint16_t>(UINT16_MAX);
  writer.write<uint32_t>(kInZip64Field).write<uint32_t>(kInZip64Field).write<uint16_t>(0);
}

}  // namespace

bool is_zip(std::span<const std::byte> bytes) {
  return as_text(bytes).starts_with(kLocalHeader) || as_text(bytes).starts_with(kEnd);
}

std::vector<ZipMember> decode_zip(std::span<const std::byte> archive) {
  const Directory directory = find_directory(archive);
  std::vector<Entry> entries;
  for (ByteReader listing(archive, directory.offset); entries.size() < directory.count;)
    entries.push_back(read_entry(listing));

  // Each member may reach only to the start of the next. Bytes that several shared would be inflated for each.
  std::set<uint64_t> starts = {archive.size()};
  for (const Entry& entry : entries) {
    require<InputError>(entry.offset < archive.size(), "the archive is cut short");
    require<InputError>(starts.insert(entry.offset).second, "{:?} in it overlaps another member", entry.name);
  }
  std::vector<ZipMember> members;
  for (const Entry& entry : entries) {
    const std::span<const std::byte> packed = packed_bytes_of(archive, entry);
    const auto end = static_cast<uint64_t>(packed.data() + packed.size() - archive.data());
    require<InputError>(end <= *starts.upper_bound(entry.offset), "{:?} in it overlaps another member", entry.name);
    members.push_back(extract(packed, entry));
  }
  return members;
}

// Always in the 64-bit form, so that small and large archives take the same path.
std::vector<std::byte> encode_zip(const std::vector<ZipMember>& members) {
  ByteWriter archive;
  ByteWriter directory;
  for (const ZipMember& member : members) {
    require<Error>(member.name.size() <= UINT16_MAX, "a name of {} bytes is too long for an archive",
                   member.name.size());
    const uint32_t checksum = checksum_of(member.bytes);
    const uint64_t size = member.bytes.size();

    write_description(directory.text(kDirectoryEntry).write<uint16_t>(kZip64Version), member, checksum, 28);
    directory.write<uint16_t>(0).write<uint64_t>(0).write<uint32_t>(kInZip64Field).text(member.name);
    directory.write<uint16_t>(kZip64Field).write<uint16_t>(24);
    directory.write<uint64_t>(size).write<uint64_t>(size).write<uint64_t>(archive.size());

    write_description(archive.text(kLocalHeader), member, checksum, 20);
    archive.text(member.name).write<uint16_t>(kZip64Field).write<uint16_t>(16);
    archive.write<uint64_t>(size).write<uint64_t>(size).append(member.bytes);
  }
  const uint64_t directory_offset = archive.size();
  write_end(archive.append(directory.finish()), members.size(), directory_offset);
  return archive.finish();
}

}  // namespace pumice::formats
