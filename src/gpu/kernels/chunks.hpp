// Reading a GEMM's operand a chunk at a time, however it is stored: as floats, as bytes, or as quantised codes.
// Loading and decoding are apart, so that many loads can be in flight before the first is waited for.
//
// Offsets are those of the operand's layout. A packed weight has a line along K for each output, which starts
// on a whole chunk. Its last chunk may run past K, and has finite values there.
#pragma once

#include "gpu/code_order.hpp"
#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

class ChunkReader {
 public:
  /// What was loaded, as u32 words: the elements, and for codes the other parts of their format.
  using Chunk = std::vector<Expr>;

  ChunkReader(Context& context, plan::TensorId tensor);
  /// For codes at the start of the kernel's scratch memory, whose scales start `scales` bytes into it.
  ChunkReader(Context& context, const plan::BlockFormat& format, Expr scales);

  /// The elements in a chunk: 16 bytes of them, or fewer if a block is shorter.
  static int longest(const plan::Tensor& tensor);
  /// Whether `fetch` takes so many codes at once. They may be those of two blocks of one superblock.
  static bool has_chunks_of(const plan::BlockFormat& format, int count);

  /// Starts the loads of `count` elements: a power of two that divides `offset`.
  Chunk fetch(Expr offset, int count) const;
  /// How many words that gives. If all are 0, so are the elements.
  size_t words(int count) const { return sections(count).end; }

  /// `length` of the chunk's `count` elements from `first` on, as a chunk of their own. Floats must be whole words.
  Chunk part(const Chunk& chunk, int count, int first, int length) const;
  /// How many of a chunk's `count` elements share a scale. All that follows takes chunks of no more than that.
  int block_in(int count) const { return format_ ? static_cast<int>(std::min<int64_t>(count, format_->block)) : count; }

  /// The elements, as f32.
  Exprs decode(const Chunk& chunk, int count) const;
  /// The same in parts, so that a dot product can be scaled once: an element is unscaled * scale + minimum.
  Exprs unscaled(const Chunk& chunk, int count) const;
  Expr scale(const Chunk& chunk, int count) const;
  std::optional<Expr> minimum(const Chunk& chunk, int count) const;
  /// The elements as pairs of f16, where the device has fragments of those, and so their arithmetic too.
  std::vector<Expr> halves(const Chunk& chunk, int count) const;

  /// Unscaled codes as i8, four to a word, in the order of CodeOrder::code_in_byte.
  struct Bytes {
    std::vector<Expr> words;
    std::optional<Expr> zero_point;  ///< An i32 that is yet to be taken from each.
  };
  /// For a format that allows byte products. A dot product can take the zero point away once, from its sum.
  Bytes bytes(const Chunk& chunk, int count) const;
  /// The same with that done.
  std::vector<Expr> signed_bytes(const Chunk& chunk, int count) const;

  /// The type of the elements, unless they are quantised codes.
  std::optional<DType> plain_dtype() const { return format_ ? std::nullopt : std::optional(dtype_); }
  int bits() const;
  CodeOrder order() const { return {bits(), format_ ? format_->high_bits : 0}; }
  bool may_exceed_f16() const { return format_ ? format_->may_exceed_f16 : is_float(dtype_) && dtype_ != DType::kF16; }

 private:
  /// Where each part starts among a chunk's words. The elements, or their low bits, come first.
  struct Sections {
    int high_bits;
    int scales;
    int zero_point;
    int factors;
    int end;
  };
  /// An unsigned code among the bits of a word.
  struct Field {
    Expr word;
    int position;
    int bits;
  };

  const plan::BlockFormat& format() const;
  Sections sections(int count) const;
  Chunk fetch_bytes(Expr offset, int count) const;
  /// The codes in word `index` of those that `bytes` gives, with their high bits. Levels are not applied.
  Expr spread(const Chunk& chunk, int count, int index) const;
  std::vector<Field> fields(const Chunk& chunk, int count) const;
  /// What has to be taken from each field, and whether that is a small whole number.
  std::pair<Expr, bool> zero_of_fields(const Chunk& chunk, int count) const;
  /// 0 is the scale, and 1 the minimum.
  Expr parameter(const Chunk& chunk, int count, int which) const;

  Context* context_;
  plan::TensorId tensor_;
  DType dtype_;
  std::optional<plan::BlockFormat> format_;
  // Where these parts of a quantised tensor start, in bytes.
  Expr high_bits_ = 0;
  Expr scales_ = 0;
  Expr zero_points_ = 0;
  Expr factors_ = 0;
};

}  // namespace pumice::gpu
