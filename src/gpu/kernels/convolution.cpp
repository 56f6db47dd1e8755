// Convolution as a matrix product whose left operand gathers its windows as it is loaded. Rows are output pixels,
// the depth runs over taps and then channels, and the groups are the batch.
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
  const int64_t depth = count_taps(window) * channels;

  const auto has_chunks = [&](bool cooperative) {
    const int chunk = chunk_size(cooperative);
    return channels % chunk == 0 && has_runs(input.layout, last, chunk);
  };
  const auto windows = [&](Context& context, Expr group, bool cooperative) {
    const auto line = [&, group](Expr pixel) -> MatrixSource::Line {
      return [&, group, at = WindowAt(context, input.layout, window, pixel)](Expr position) {
        const Expr tap = depth == channels ? 0 : position / channels;
        const Location start = at[tap];
        return Location{
            start.offset + context.offset(input.layout.axes[last], group * channels + position - tap * channels),
            start.exists};
      };
    };
    return MatrixSource{input.tensor, job.step.rows, depth, true, has_chunks(cooperative), line};
  };

  const Size output_stride = filter.layout.stride(last);
  plan::Layout matrices = plan::Layout::strided({convolution.groups, outputs}, {output_stride * outputs, output_stride},
                                                filter.layout.offset);
  matrices.axes.push_back(filter.layout.merged(std::array{last}).axes[0]);
  const auto filters = [&](Context& context, Expr group, bool cooperative) {
    return strided_source(context, {filter.tensor, matrices}, group, cooperative);
  };
  return generate_gemm(job, {convolution.groups, job.step.rows, outputs, depth, true,
                             lies_along_depth(job, {filter.tensor, matrices}), windows, filters, !has_chunks(true)});
}

}  // namespace pumice::gpu
