// Decoding JPEG and PNG files, with libjpeg-turbo and libpng.
#include "cli/image_files.hpp"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "base/check.hpp"
#include "cli/file_signatures.hpp"
#include "formats/tensors/bytes.hpp"

// These need <cstdio> first, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
#include <png.h>

#include <jerror.h>

namespace pumice::cli {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kMaxPixels = int64_t{1} << 28;

constexpr std::array<FileSignature, 11> kSignatures = {{
    {"JPEG", 0, "\xFF\xD8\xFF"},
    {"PNG", 0, "\x89PNG"},
    {"WebP", 8, "WEBPVP8"},
    {"HEIF", 4, "ftyphei"},
    {"HEIF", 4, "ftypmif1"},
    {"AVIF", 4, "ftypavi"},
    {"JPEG XL", 4, "JXL "},
    {"GIF", 0, "GIF8"},
    {"BMP", 0, "BM"},
    {"TIFF", 0, "II*\0"sv},
    {"TIFF", 0, "MM\0*"sv},
}};

/// The orientation in a block of EXIF data, which has the form of a TIFF file. Viewers pass over a damaged one too.
int orientation_in(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x112;
  constexpr uint32_t kLongType = 4;
  constexpr size_t kEntryBytes = 12;
  const auto number = [&, is_little_endian = exif.starts_with("II")](size_t offset, size_t bytes) {
    uint32_t value = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= exif.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(exif[offset + (is_little_endian ? bytes - 1 - i : i)]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + index * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const uint32_t orientation = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return orientation >= 1 && orientation <= 8 ? static_cast<int>(orientation) : 1;
  }
  return 1;
}

void require_within_limit(int64_t width, int64_t height) {
  require<InputError>(width * height <= kMaxPixels, "the image has {} x {} pixels, and the most is {} in all", width,
                      height, kMaxPixels);
}

// The memory is left untouched, so a small file that claims to be a large image costs nothing.
void allocate_samples(Image& image) {
  image.samples =
      std::make_unique_for_overwrite<uint8_t[]>(image.width * image.height * image.channels * image.sample_bytes);
}

/// Both libraries report an error to a function that must not return, and an exception cannot cross their frames on
/// every system. So that function jumps back to here, and the exception starts from here.
class ErrorTrap {
 public:
  explicit ErrorTrap(std::string_view format) : format_(format) {}

  /// Nothing that `calls` declares may have a destructor.
  void run(const auto& calls) {
    if (setjmp(landing_) != 0) fail<InputError>("the {} image cannot be decoded: {}", format_, cause_.data());
    calls();
  }

  [[noreturn]] void spring(const char* cause) {
    std::snprintf(cause_.data(), cause_.size(), "%s", cause);
    std::longjmp(landing_, 1);
  }

 private:
  std::string_view format_;
  std::jmp_buf landing_ = {};
  std::array<char, JMSG_LENGTH_MAX> cause_ = {};
};

constexpr const char* kCutShort = "the file is cut short";

[[noreturn]] void on_jpeg_error(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> cause = {};
  jpeg->err->format_message(jpeg, cause.data());
  static_cast<ErrorTrap*>(jpeg->client_data)->spring(jpeg->err->msg_code == JWRN_JPEG_EOF ? kCutShort : cause.data());
}

// After most warnings, libjpeg makes pixels up. These few are about slips of cameras that lose none.
void on_jpeg_message(j_common_ptr jpeg, int level) {
  constexpr std::array<int, 4> kHarmless = {JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR, JWRN_ADOBE_XFORM,
                                            JWRN_NOT_SEQUENTIAL};
  if (level < 0 && std::ranges::count(kHarmless, jpeg->err->msg_code) == 0) on_jpeg_error(jpeg);
}

// Adobe's programs, and those that follow them, store how little there is of each ink.
void convert_inks_to_rgb(Image& image, bool is_inverted) {
  const auto light = [&](int64_t index) { return is_inverted ? image.samples[index] : 255 - image.samples[index]; };
  for (int64_t pixel = 0; pixel < image.width * image.height; ++pixel) {
    const int shade = light(4 * pixel + 3);
    for (int channel = 0; channel < 3; ++channel)
      image.samples[3 * pixel + channel] = static_cast<uint8_t>((light(4 * pixel + channel) * shade + 127) / 255);
  }
  image.channels = 3;
}

Image decode_jpeg(std::string_view file) {
  constexpr std::string_view kExifMark = "Exif\0\0"sv;
  Image image{.format = "JPEG"};
  ErrorTrap trap(image.format);
  jpeg_error_mgr errors = {};
  jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors), .client_data = &trap};
  errors.error_exit = on_jpeg_error;
  errors.emit_message = on_jpeg_message;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(&jpeg, jpeg_destroy_decompress);
  trap.run([&] {
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(&jpeg, TRUE);
    jpeg_calc_output_dimensions(&jpeg);
  });
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (!data.starts_with(kExifMark)) continue;
    image.orientation = orientation_in(data.substr(kExifMark.size()));
    break;
  }
  require<InputError>(jpeg.out_color_space != JCS_UNKNOWN, "the JPEG image has {} channels of an unknown meaning",
                      jpeg.num_components);
  image.width = jpeg.output_width;
  image.height = jpeg.output_height;
  image.channels = jpeg.output_components;
  require_within_limit(image.width, image.height);
  allocate_samples(image);
  trap.run([&] {
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < jpeg.output_height) {
      JSAMPROW row = &image.samples[jpeg.output_scanline * image.width * image.channels];
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
  });
  if (jpeg.out_color_space == JCS_CMYK) convert_inks_to_rgb(image, jpeg.saw_Adobe_marker != 0);
  return image;
}

[[noreturn]] void on_png_error(png_structp png, png_const_charp cause) {
  static_cast<ErrorTrap*>(png_get_error_ptr(png))->spring(cause);
}

void read_png_bytes(png_structp png, png_bytep bytes, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) png_error(png, kCutShort);
  std::memcpy(bytes, rest.data(), count);
  rest.remove_prefix(count);
}

Image decode_png(std::string_view file) {
  struct Reader {
    ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }
    png_structp png = nullptr;
    png_infop info = nullptr;
  } reader;
  png_structp& png = reader.png;
  png_infop& info = reader.info;
  Image image{.format = "PNG"};
  ErrorTrap trap(image.format);
  // Its warnings are about colour profiles and other chunks that hold no pixels.
  png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &trap, on_png_error, [](png_structp, png_const_charp) {});
  info = png_create_info_struct(png);
  if (info == nullptr) throw std::bad_alloc();
  int passes = 0;
  trap.run([&] {
    png_set_read_fn(png, &file, read_png_bytes);
    png_read_info(png, info);
    png_set_expand(png);  // a palette, a transparent colour and fewer than 8 bits become plain samples
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
  });
  image.width = png_get_image_width(png, info);
  image.height = png_get_image_height(png, info);
  image.channels = png_get_channels(png, info);
  image.sample_bytes = png_get_bit_depth(png, info) / 8;
  require_within_limit(image.width, image.height);
  allocate_samples(image);
  trap.run([&] {
    for (int64_t row = 0; row < passes * image.height; ++row)
      png_read_row(png, &image.samples[row % image.height * png_get_rowbytes(png, info)], nullptr);
    png_read_end(png, info);  // the EXIF data may follow the pixels
  });
  png_bytep exif = nullptr;
  if (png_uint_32 size = 0; png_get_eXIf_1(png, info, &size, &exif) != 0)
    image.orientation = orientation_in({reinterpret_cast<const char*>(exif), size});
  return image;
}

}  // namespace

bool is_image(std::span<const std::byte> bytes) { return !format_of(formats::as_text(bytes), kSignatures).empty(); }

Image decode_image(std::span<const std::byte> bytes) {
  const std::string_view file = formats::as_text(bytes);
  const std::string_view format = format_of(file, kSignatures);
  if (format == "JPEG") return decode_jpeg(file);
  if (format == "PNG") return decode_png(file);
  fail<InputError>("the image is in the {} format; save it as PNG or JPEG", format);
}

}  // namespace pumice::cli
