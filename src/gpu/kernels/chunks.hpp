// Reading a GEMM's operand a chunk at a time, however it is stored: as floats, as bytes, or as quantised codes.
// Loading and decoding are apart, so that many loads can be in flight before the first is waited for.
//
// Offsets are those of the operand's layout. A packed weight has a line along K for each output, which starts
// on a whole chunk. Its last chunk may run past K, and has finite values there.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

class ChunkReader {
 public:
  /// What was loaded, as u32 words: the elements, and for codes their block's scale and zero point.
  using Chunk = std::vector<Expr>;

  ChunkReader(Context& context, plan::TensorId tensor);
  /// For codes at the start of the kernel's scratch memory, whose scales start `scales` bytes into it.
  ChunkReader(Context& context, const plan::BlockFormat& format, Expr scales);

  /// The elements in a chunk: 16 bytes of them, or fewer if a block is shorter.
  static int longest(const plan::Tensor& tensor);

  /// Starts the loads of `count` elements: a power of two that divides `offset`, and for codes their block.
  Chunk fetch(Expr offset, int count) const;
  /// How many words that gives. If all are 0, so are the elements.
  size_t words(int count) const;

  /// `length` of the chunk's `count` elements from `first` on, as a chunk of their own. They must be whole words.
  Chunk part(const Chunk& chunk, int count, int first, int length) const;

  /// The elements, as f32.
  Exprs decode(const Chunk& chunk, int count) const;
  /// The same in two parts, so that a dot product can be scaled once. The scale of plain elements folds away.
  Exprs unscaled(const Chunk& chunk, int count) const;
  Expr scale(const Chunk& chunk, int count) const;
  /// For a format that allows byte products: each code less its zero point as an i8, four to a word. They come in the
  /// order that takes no shuffling, which `code_in_byte` gives.
  std::vector<Expr> signed_bytes(const Chunk& chunk, int count) const;

  /// The type of the elements, unless they are quantised codes.
  std::optional<DType> plain_dtype() const { return format_ ? std::nullopt : std::optional(dtype_); }
  int bits() const;
  bool may_exceed_f16() const { return format_ ? format_->may_exceed_f16 : is_float(dtype_) && dtype_ != DType::kF16; }

 private:
  int element_words(int count) const { return ceil_div(count * bits(), 32); }
  Chunk fetch_bytes(Expr offset, int count) const;

  Context* context_;
  plan::TensorId tensor_;
  DType dtype_;
  std::optional<plan::BlockFormat> format_;
  Expr scales_ = 0;  // where these parts of a quantised tensor start, in bytes
  Expr zero_points_ = 0;
};

/// Which of a chunk's codes of `bits` each lands in byte `index` of ChunkReader::signed_bytes.
int code_in_byte(int index, int bits);

}  // namespace pumice::gpu
