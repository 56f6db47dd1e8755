// Decoding WAV files, and the other sound files that people have, with libsndfile.
#include "cli/sound_files.hpp"

#include <sndfile.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "base/check.hpp"
#include "cli/file_signatures.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::cli {
namespace {

constexpr sf_count_t kFramesPerRead = 4096;

constexpr std::array<FileSignature, 10> kSignatures = {{
    {"WAV", 8, "WAVE"},
    {"AIFF", 8, "AIF"},
    {"FLAC", 0, "fLaC"},
    {"Ogg", 0, "OggS"},
    {"MP3", 0, "ID3"},
    {"MP3", 0, "\xFF\xFB"},
    {"MP3", 0, "\xFF\xF3"},
    {"MP3", 0, "\xFF\xE3"},
    {"MP4", 4, "ftyp"},
    {"WebM", 0, "\x1A\x45\xDF\xA3"},
}};

/// Bytes as a file that libsndfile can read.
struct MemoryFile {
  static MemoryFile& of(void* file) { return *static_cast<MemoryFile*>(file); }
  static sf_count_t length(void* file) { return std::ssize(of(file).bytes); }
  static sf_count_t tell(void* file) { return of(file).position; }

  static sf_count_t seek(sf_count_t offset, int origin, void* file) {
    const sf_count_t start = origin == SF_SEEK_SET ? 0 : (origin == SF_SEEK_CUR ? tell(file) : length(file));
    return of(file).position = start + std::clamp(offset, -start, length(file) - start);
  }

  static sf_count_t read(void* destination, sf_count_t wanted, void* file) {
    const sf_count_t count = std::clamp<sf_count_t>(wanted, 0, length(file) - tell(file));
    std::memcpy(destination, of(file).bytes.data() + tell(file), count);
    of(file).position += count;
    return count;
  }

  std::span<const std::byte> bytes;
  sf_count_t position = 0;
};

// The packages' libsndfile is built without those of FLAC, Ogg and MP3.
bool has_codecs() {
  SF_FORMAT_INFO flac = {.format = SF_FORMAT_FLAC};
  return sf_command(nullptr, SFC_GET_FORMAT_INFO, &flac, sizeof flac) == 0;
}

// libsndfile reads as much of such a file as there is, without a word.
bool is_cut_short(std::string_view file) {
  constexpr uint64_t kUnknownLength = 0x7FFF0000;  // a program that writes to a pipe puts this or more
  const bool is_big_endian = file.starts_with("RIFX") || file.starts_with("FORM");
  const bool is_wide = file.starts_with("RF64") && file.size() >= 28;
  if (!is_big_endian && !is_wide && !file.starts_with("RIFF")) return false;
  const std::string_view field = is_wide ? file.substr(20, 8) : file.substr(4, 4);
  uint64_t length = 0;
  for (size_t i = 0; i < field.size(); ++i)
    length = length << 8 | static_cast<uint8_t>(field[is_big_endian ? i : field.size() - 1 - i]);
  // The length should leave out the first 8 bytes, but some programs count them.
  return length > file.size() && length < (is_wide ? INT64_MAX : kUnknownLength);
}

}  // namespace

bool is_sound(std::span<const std::byte> bytes) { return !format_of(formats::as_text(bytes), kSignatures).empty(); }

Sound decode_sound(std::span<const std::byte> bytes) {
  const std::string_view format = format_of(formats::as_text(bytes), kSignatures);
  const bool is_known = format == "WAV" || format == "AIFF" || (format != "MP4" && format != "WebM" && has_codecs());
  require<InputError>(is_known, "it is in the {} format; save its sound as WAV", format);
  const auto require_sound = [&](bool condition, std::string_view cause) {
    require<InputError>(condition, "the {} file cannot be decoded: {}", format, cause);
  };
  require_sound(!is_cut_short(formats::as_text(bytes)), "it is cut short");

  MemoryFile memory{bytes};
  SF_VIRTUAL_IO access = {MemoryFile::length, MemoryFile::seek, MemoryFile::read, nullptr, MemoryFile::tell};
  SF_INFO info = {};
  const std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> file(sf_open_virtual(&access, SFM_READ, &info, &memory), sf_close);
  require_sound(file != nullptr, sf_strerror(file.get()));
  const auto require_within_limit = [&](sf_count_t frames) {
    require<InputError>(frames <= kMaxSamples / info.channels, "the sound has over {} samples", kMaxSamples);
  };
  const bool is_length_known = info.frames != SF_COUNT_MAX && format != "MP3";
  if (is_length_known) require_within_limit(info.frames);

  Sound sound{std::string(format), info.samplerate, info.channels, {}};
  std::vector<float> block(kFramesPerRead * info.channels);
  for (sf_count_t count = kFramesPerRead; count > 0;) {
    count = sf_readf_float(file.get(), block.data(), kFramesPerRead);
    require_sound(sf_error(file.get()) == SF_ERR_NO_ERROR, sf_strerror(file.get()));
    require_within_limit(sound.length() + count);
    sound.samples.insert(sound.samples.end(), block.begin(), block.begin() + count * info.channels);
  }
  require_sound(!is_length_known || sound.length() >= info.frames, "it is cut short");
  require<InputError>(sound.length() > 0, "the {} file has no samples", format);
  return sound;
}

}  // namespace pumice::cli
