// Convolution as an implicit GEMM: the left operand gathers its windows as its tiles are loaded, so no im2col buffer
// exists. A convolution's groups are the batch.
//
//                       K = taps x channels           outputs
//                    +-------+-------+-------+       +--------+
//    output pixels   | tap 0 | tap 1 |  ...  |   x   | filter | K
//                    +-------+-------+-------+       +--------+
#include "gpu/kernels/gemm.hpp"
#include "gpu/kernels/kernels.hpp"

namespace pumice::gpu {

plan::Kernel generate_convolution(const Job& job, const op::Convolution& convolution) {
  const plan::Access& input = job.operand(0);
  const plan::Access& filter = job.operand(1);
  const Window& window = convolution.window;
  const size_t last = window.size() + 1;
  const int64_t channels = filter.layout.extent(last - 1).constant();
  const int64_t outputs = filter.layout.extent(last).constant() / convolution.groups;
  const int64_t k_extent = count_taps(window) * channels;

  const int run = longest_run(input.layout, last, longest_run(channels, kLongestChunk));
  const auto windows = [&](Context& context, Expr group) {
    const auto line = [&, group](Expr pixel) -> MatrixSource::Line {
      return [&, group, at = WindowAt(context, input.layout, window, pixel)](Expr position) {
        const Expr tap = k_extent == channels ? 0 : position / channels;
        const Location start = at[tap];
        return Location{
            start.offset + context.offset(input.layout.axes[last], group * channels + position - tap * channels),
            start.exists};
      };
    };
    return MatrixSource{ChunkReader(context, input.tensor), job.step.rows, k_extent, true, run, line};
  };

  const Size output_stride = filter.layout.stride(last);
  plan::Layout matrices = plan::Layout::strided({convolution.groups, outputs}, {output_stride * outputs, output_stride},
                                                filter.layout.offset);
  matrices.axes.push_back(filter.layout.merged(std::array{last}).axes[0]);
  const auto filters = [&](Context& context, Expr group) {
    return strided_source(context, {filter.tensor, matrices}, group);
  };
  return generate_gemm(job,
                       {convolution.groups, job.step.rows, outputs, k_extent, true,
                        lies_along_k(job, {filter.tensor, matrices}), windows, filters, run, count_taps(window)},
                       Engine::for_gemm(job));
}

}  // namespace pumice::gpu
