// Rounding activations to 8 bits, for weights whose format allows it, so that a matmul can use dot products of bytes.
#include "gpu/kernels/byte_activations.hpp"

#include <bit>

namespace pumice::gpu {
namespace {

constexpr uint32_t kSignBits = 0x80808080U;

// Scratch memory holds the unsigned codes of all rows, and then their scales.
constexpr plan::BlockFormat kActivationFormat{.bits = 8, .block = kScaledBlock, .zero_point = 128};

plan::Launch round_rows(const Job& job, const Size& blocks_per_row) {
  const plan::Access& left = job.operand(0);
  const Size k_extent = left.layout.extent(2);
  const Size blocks = job.step.rows * blocks_per_row;
  const int weight_bits = job.plan.tensors[job.operand(1).tensor].block_format.value_or(kActivationFormat).bits;
  const int run = longest_run(left.layout, 2, ChunkReader::longest(job.plan.tensors[left.tensor]));

  Context context(job, std::min(64, job.target.max_workgroup_threads));
  context.for_each_thread(blocks, [&](Expr block) {
    const Expr row = block / context.size(blocks_per_row);
    const Expr first = block % context.size(blocks_per_row) * kScaledBlock;
    const Expr rows = context.size(left.layout.extent(1));
    const Expr start = context.offset(left.layout, row / rows, row % rows);
    Exprs values;
    for (int i = 0; i < kScaledBlock; i += run) {
      const Expr exists = k_extent.is_multiple_of(kScaledBlock) ? Expr(true) : first + i < context.size(k_extent);
      const Expr offset = start + context.offset(left.layout.axes[2], select(exists, first + i, 0));
      for (const Expr value : context.load(left.tensor, offset, run)) values.push_back(select(exists, value, 0.0));
    }
    RoundedBlock rounded = round_block(values, weight_bits);
    for (Expr& word : rounded.words) word = bitcast(word ^ kSignBits, Type::kF32);
    context.store(plan::kScratch, block * rounded.words.size(), rounded.words);
    context.store(plan::kScratch, context.size(blocks) * rounded.words.size() + block, {rounded.scale});
  });
  return context.finish("round to bytes");
}

}  // namespace

bool may_round_activations(const Job& job, const plan::Step& step) {
  if (!job.target.dots.signed_bytes || !step.anchor || !std::holds_alternative<op::MatMul>(step.anchor->op))
    return false;
  const std::optional<plan::BlockFormat>& format = job.plan.tensors[step.anchor->operands[1].tensor].block_format;
  return format && format->allows_byte_products && format->block % kScaledBlock == 0;
}

RoundedBlock round_block(const Exprs& values, int weight_bits) {
  // Magnitudes are compared by their bits, among which a NaN is the largest, and so is not lost.
  Expr largest_bits = 0;
  for (const Expr value : values) largest_bits = max(largest_bits, bitcast(abs(value), Type::kU32));
  const Expr largest = bitcast(largest_bits, Type::kF32);
  constexpr double kTooSmallToInvert = 1e-36;
  const Expr factor = select(largest > kTooSmallToInvert, 127.0 / largest, 0.0);

  // Adding this leaves a number, rounded to a whole one, in the last bits of a float.
  constexpr double kRounder = 3 << 22;
  std::vector<Expr> words(values.size() / 4, 0);
  for (int byte = 0; byte < std::ssize(values); ++byte) {
    const Expr code = bitcast(fma(values[code_in_byte(byte, weight_bits)], factor, kRounder), Type::kU32) & 0xFF;
    words[byte / 4] = words[byte / 4] | code << byte % 4 * 8;
  }
  return {words, relaxed_mul(largest, 1.0 / 127)};
}

std::optional<plan::Kernel> generate_rounded_matmul(const Job& job) {
  const Size blocks_per_row = ceil_div(job.operand(0).layout.extent(2), kScaledBlock);
  const Size k_extent = blocks_per_row * kScaledBlock;
  const Size blocks = job.step.rows * blocks_per_row;
  constexpr int kWordsPerBlock = kScaledBlock / 4 + 1;
  const Size scratch_words = ceil_div(blocks * kWordsPerBlock, 8) * 8;  // so that what follows is aligned
  if (4 * static_cast<uint64_t>(job.most(scratch_words)) > std::min<uint64_t>(job.target.max_binding_bytes, INT32_MAX))
    return std::nullopt;

  const auto codes = [&](Context& context, Expr /*batch*/) {
    const auto line = [length = context.size(k_extent)](Expr row) -> MatrixSource::Line {
      return [start = row * length](Expr k_index) { return Location{start + k_index, true}; };
    };
    const ChunkReader reader(context, kActivationFormat, context.size(blocks * kScaledBlock));
    return MatrixSource{reader, job.step.rows, k_extent, true, kLongestChunk, line};
  };
  // Quantised weights are one matrix, so the batch is only more rows.
  const auto weights = [&](Context& context, Expr /*batch*/) {
    return strided_source(context, {job.operand(1).tensor, job.operand(1).layout.transposed({0, 2, 1})}, 0);
  };
  const GemmProblem problem{.batch = 1,
                            .rows = job.step.rows,
                            .columns = job.step.columns,
                            .k_extent = k_extent,
                            .left = codes,
                            .right = weights,
                            .scratch_words = scratch_words};
  plan::Kernel kernel = generate_gemm(job, problem, Engine::for_scaled_bytes());
  kernel.launches.insert(kernel.launches.begin(), round_rows(job, blocks_per_row));
  return kernel;
}

}  // namespace pumice::gpu
