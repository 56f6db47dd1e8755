// Rounding activations to 8 bits, for weights whose format allows it, so that a matmul can use dot products of bytes.
#include "gpu/kernels/byte_activations.hpp"

#include <bit>

namespace pumice::gpu {
namespace {

constexpr uint32_t kSignBits = 0x80808080U;

constexpr int kLongestRoundedBlock = 32;

// Scratch memory holds the unsigned codes of all rows, and then their scales. Where the weights have minima, each
// scale is followed by the sum of its block.
plan::BlockFormat activation_format(const plan::BlockFormat& weights) {
  return {.bits = 8,
          .block = longest_run(weights.block, kLongestRoundedBlock),
          .has_minima = weights.has_minima,
          .zero_point = 128};
}

plan::Launch round_rows(const Job& job, const plan::BlockFormat& weights, const Size& blocks_per_row) {
  const plan::Access& left = job.operand(0);
  const Size k_extent = left.layout.extent(2);
  const Size blocks = job.step.rows * blocks_per_row;
  const int64_t length = activation_format(weights).block;
  const int run = longest_run(left.layout, 2, ChunkReader::longest(job.plan.tensors[left.tensor]));

  Context context(job, std::min(64, job.target.max_workgroup_threads));
  context.for_each_thread(blocks, [&](Expr block) {
    const Expr row = block / context.size(blocks_per_row);
    const Expr first = block % context.size(blocks_per_row) * length;
    const Expr rows = context.size(left.layout.extent(1));
    const Expr start = context.offset(left.layout, row / rows, row % rows);
    Exprs values;
    for (int i = 0; i < length; i += run) {
      const Expr exists = k_extent.is_multiple_of(length) ? Expr(true) : first + i < context.size(k_extent);
      const Expr offset = start + context.offset(left.layout.axes[2], select(exists, first + i, 0));
      for (const Expr value : context.load(left.tensor, offset, run)) values.push_back(select(exists, value, 0.0));
    }
    RoundedBlock rounded = round_block(values, weights.bits);
    for (Expr& word : rounded.words) word = bitcast(word ^ kSignBits, Type::kF32);
    context.store(plan::kScratch, block * rounded.words.size(), rounded.words);
    Exprs parameters{rounded.scale};
    if (weights.has_minima) parameters.push_back(convert(rounded.sum, Type::kF32) * rounded.scale);
    context.store(plan::kScratch, context.size(blocks) * rounded.words.size() + block * parameters.size(), parameters);
  });
  return context.finish("round to bytes");
}

}  // namespace

bool may_round_activations(const Job& job, const plan::Step& step) {
  if (!job.target.dots.signed_bytes || !step.anchor || !std::holds_alternative<op::MatMul>(step.anchor->op))
    return false;
  const std::optional<plan::BlockFormat>& format = job.plan.tensors[step.anchor->operands[1].tensor].block_format;
  return format && format->allows_byte_products;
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
    const Expr code =
        bitcast(fma(values[CodeOrder{weight_bits}.code_in_byte(byte)], factor, kRounder), Type::kU32) & 0xFF;
    words[byte / 4] = words[byte / 4] | code << byte % 4 * 8;
  }
  Expr sum = Kernel::of({largest}).constant(Type::kI32, 0);
  for (const Expr word : words) sum = dot(Dot::kSignedBytes, word, 0x01010101, sum);
  return {words, relaxed_mul(largest, 1.0 / 127), sum};
}

std::optional<plan::Kernel> generate_rounded_matmul(const Job& job) {
  const plan::BlockFormat given = job.plan.tensors[job.operand(1).tensor].block_format.value_or(plan::BlockFormat());
  const plan::BlockFormat format = activation_format(given);
  const Size blocks_per_row = ceil_div(job.operand(0).layout.extent(2), format.block);
  const Size k_extent = blocks_per_row * format.block;
  const Size blocks = job.step.rows * blocks_per_row;
  const int64_t words_per_block = format.block / 4 + format.parameters_per_block();
  const Size scratch_words = ceil_div(blocks * words_per_block, 8) * 8;  // so that what follows is aligned
  if (4 * static_cast<uint64_t>(job.most(scratch_words)) > std::min<uint64_t>(job.target.max_binding_bytes, INT32_MAX))
    return std::nullopt;

  // Against one matrix, a batch is only more rows.
  const plan::OperandLookup* lookup = job.step.anchor->lookup_of(1);
  const Size batch = lookup != nullptr ? job.operand(0).layout.extent(0) : 1;
  const Size rows = lookup != nullptr ? job.operand(0).layout.extent(1) : job.step.rows;
  const auto codes = [&](Context& context, Expr matrix) {
    const auto line = [length = context.size(k_extent),
                       first = matrix * context.size(rows)](Expr row) -> MatrixSource::Line {
      return [start = (first + row) * length](Expr k_index) { return Location{start + k_index, true}; };
    };
    return MatrixSource{
        {context, format, context.size(blocks * format.block)}, rows, k_extent, true, kLongestChunk, line};
  };
  const auto weights = [&](Context& context, Expr matrix) {
    return strided_source(context, {job.operand(1).tensor, job.operand(1).layout.transposed({0, 2, 1})}, matrix,
                          lookup);
  };
  const GemmProblem problem{.batch = batch,
                            .rows = rows,
                            .columns = job.step.columns,
                            .k_extent = k_extent,
                            .left = codes,
                            .right = weights,
                            .scratch_words = scratch_words};
  plan::Kernel kernel =
      generate_gemm(job, problem, Engine::for_scaled_bytes(static_cast<int>(format.block), format.has_minima));
  kernel.launches.insert(kernel.launches.begin(), round_rows(job, given, blocks_per_row));
  return kernel;
}

}  // namespace pumice::gpu
