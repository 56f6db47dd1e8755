// The frame of a module file: a header with the version and checksums, a manifest, and aligned sections of data.
#include "formats/module/container.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/integers.hpp"
#include "base/mapped_file.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::module_file {
namespace {

// As in PNG, a transfer that drops the eighth bit or converts line ends spoils it.
constexpr std::array<char, 8> kMagic = {'\x89', 'P', 'U', 'M', 'I', 'C', 'E', '\n'};

constexpr uint64_t kSectionAlignment = 64;
// The data and its large sections start on pages of their own, which can leave memory once a weight is packed.
constexpr uint64_t kPageBytes = 4096;
constexpr uint64_t kLargeSectionBytes = 16 * kPageBytes;
// A checksum is fed this much at a time, which bounds both the memory that it holds and the wait for a cancel.
constexpr size_t kChunkBytes = size_t{8} << 20;

// Every version keeps the magic, the version and the header's checksum where they are.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kVersion;
  uint32_t reserved = 0;
  uint64_t file_bytes = 0;
  uint64_t manifest_bytes = 0;
  uint64_t data_offset = 0;
  uint64_t body_checksum = 0;
  uint64_t reserved_too = 0;
  uint64_t checksum = 0;

  uint64_t own_checksum() const { return XXH3_64bits(this, offsetof(Header, checksum)); }
};
static_assert(sizeof(Header) == 64);

uint64_t checksum_of(std::span<const SharedBytes> runs) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (const SharedBytes& run : runs) {
    for (size_t start = 0; start < run.bytes.size(); start += kChunkBytes) {
      check_cancelled();
      const std::span chunk = run.bytes.subspan(start, std::min(kChunkBytes, run.bytes.size() - start));
      XXH3_64bits_update(&state, chunk.data(), chunk.size());
      if (run.backing == Literal::Backing::kMappedFile) MappedFile::release_pages(chunk);
    }
  }
  return XXH3_64bits_digest(&state);
}

SharedBytes owning(std::string text) {
  const auto owner = std::make_shared<const std::string>(std::move(text));
  return {std::as_bytes(std::span(*owner)), owner};
}

SharedBytes padding(uint64_t size, uint64_t alignment) {
  static constexpr std::array<std::byte, kPageBytes> kZeros = {};
  return {std::span(kZeros).first(round_up(size, alignment) - size), nullptr};
}

}  // namespace

bool is_module(std::span<const std::byte> bytes) {
  return formats::as_text(bytes).starts_with(std::string_view(kMagic.data(), kMagic.size()));
}

SharedBytes section_of(const SharedBytes& data, Extent extent) {
  require<ModelError>(extent.offset <= data.bytes.size() && extent.size <= data.bytes.size() - extent.offset,
                      "a section of {} bytes at {} lies outside it", extent.size, extent.offset);
  return {data.bytes.subspan(extent.offset, extent.size), data.owner, data.backing};
}

Container Container::open(const SharedBytes& file) {
  const size_t size = file.bytes.size();
  require<ModelError>(is_module(file.bytes), "it does not start as one does");
  Header header;
  require<ModelError>(size >= sizeof header, "it is cut short, at {} bytes", size);
  std::memcpy(&header, file.bytes.data(), sizeof header);
  require<ModelError>(header.checksum == header.own_checksum(),
                      "it is damaged: its header, which gives format version {}, does not match its checksum",
                      header.version);
  require<ModelError>(header.version <= kVersion,
                      "it has format version {}, and needs a newer Pumice; this one reads up to version {}",
                      header.version, kVersion);
  require<ModelError>(size >= header.file_bytes, "it is cut short, at {} of {} bytes", size, header.file_bytes);
  require<ModelError>(size == header.file_bytes, "it is damaged: {} bytes follow its end", size - header.file_bytes);
  const SharedBytes body = section_of(file, {sizeof header, size - sizeof header});
  require<ModelError>(header.body_checksum == checksum_of({&body, 1}),
                      "it is damaged: its contents do not match their checksum");
  return {formats::as_text(section_of(body, {0, header.manifest_bytes}).bytes),
          section_of(file, {header.data_offset, size - header.data_offset}), header.version};
}

Extent ContainerWriter::add(const SharedBytes& section) {
  const std::pair address(section.bytes.data(), section.bytes.size());
  if (const auto known = by_address_.find(address); known != by_address_.end()) return known->second;
  check_cancelled();
  const XXH128_hash_t hash = XXH3_128bits(section.bytes.data(), section.bytes.size());
  const auto [entry, is_new] = by_content_.try_emplace({hash.high64, hash.low64});
  if (!is_new) return entry->second;

  data_.push_back(padding(size_, section.bytes.size() < kLargeSectionBytes ? kSectionAlignment : kPageBytes));
  const Extent extent{size_ + data_.back().bytes.size(), section.bytes.size()};
  data_.push_back(section);
  size_ = extent.offset + extent.size;
  return by_address_[address] = entry->second = extent;
}

Extent ContainerWriter::add(std::string text) { return add(owning(std::move(text))); }

Image ContainerWriter::finish(std::string manifest) && {
  Header header{.manifest_bytes = manifest.size(),
                .data_offset = round_up(sizeof header + manifest.size(), kPageBytes)};
  header.file_bytes = header.data_offset + size_;
  Image image = {owning(std::move(manifest)), padding(sizeof header + header.manifest_bytes, kPageBytes)};
  image.insert(image.end(), data_.begin(), data_.end());
  header.body_checksum = checksum_of(image);
  header.checksum = header.own_checksum();
  image.insert(image.begin(), owning({reinterpret_cast<const char*>(&header), sizeof header}));
  return image;
}

}  // namespace pumice::module_file
