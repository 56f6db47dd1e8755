// Small graphs that between them reach every family of kernel and every element type, for checking a device.
//
// Most sizes are no multiple of a tile, so that kernels meet their edges.
#include "diagnostics/device_cases.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "graph/composites/attention_training.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/random.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/small_types.hpp"

namespace pumice::diagnostics {
namespace {

using enum DType;
using Cases = std::vector<DeviceCase>;
using BuildCase = std::function<Values(Operands&)>;

// Random elements repeat after this many, so that large tensors are quick to make. No stride falls in step with a
// prime.
constexpr int64_t kPeriod = 65521;
constexpr int64_t kQuantizedBlock = 32;

Literal periodic(DType dtype, Operands::Extents shape, const std::function<Scalar(int64_t)>& element) {
  const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  const size_t width = size_of(dtype);
  std::vector<std::byte> bytes(count * width);
  for (int64_t index = 0; index < std::min(count, kPeriod); ++index) element(index).store(&bytes[index * width]);
  for (int64_t index = kPeriod; index < count; index += kPeriod)
    std::memcpy(&bytes[index * width], bytes.data(), std::min(kPeriod, count - index) * width);
  return {dtype, std::move(shape), std::move(bytes)};
}

bool without_fragment_layout(Target& target) {
  return target.fragment && std::exchange(target.fast_paths.fragment_layout, false);
}

bool without_fragments(Target& target) { return std::exchange(target.fragment, std::nullopt).has_value(); }

bool with_shortest_submits(Target& target) {
  target.submit_seconds = 1e-6;
  return !target.has_host_memory;
}

/// Cooperative matrices take over such a case, so it is also run on the kernels that they replace.
void add_on_each_engine(Cases& cases, const std::string& family, const std::string& name, const BuildCase& build) {
  cases.push_back({family, name, build});
  cases.push_back({family, name + ", through shared memory", build, without_fragment_layout});
  cases.push_back({family, name + ", without cooperative matrices", build, without_fragments});
}

Values compute_in(DType dtype, Operands& operands) {
  const Value a = operands.input(dtype, {37, 19});
  const Value b = operands.input(dtype, {37, 19});
  if (dtype == kBool) return {a & b, a ^ b, select(a, cast(b, kF32), 2), swap_axes(a, 0, 1)};
  Values results = {a * b + a, minimum(a, b), a < b, swap_axes(a, 0, 1), reduce(ScalarOp::kMax, a, {1})};
  results.push_back(a / b);
  results.push_back(is_float(dtype) ? cast(a * 64, kI32) : cast(a, kF32));
  if (is_integer(dtype)) results.push_back((a % b) ^ binary(ScalarOp::kShiftRight, a, b & 7));
  return results;
}

Values convert_in(DType dtype, Operands& operands) {
  const auto spread = [&](int64_t, double number) { return dtype == kF8E8M0 ? std::exp(8 * number) : 7 * number; };
  const Value wide = operands.input(operands.random(kF32, {37, 19}, spread));
  const Value narrow = operands.input(operands.random(dtype, {37, 19}, spread));
  return {convert(wide, dtype), convert(narrow, kF32)};
}

void add_types(Cases& cases) {
  for (int index = 0; index <= static_cast<int>(kF8E8M0); ++index) {
    const auto dtype = static_cast<DType>(index);
    cases.push_back(
        {"types", std::string(name_of(dtype)), std::bind_front(is_small(dtype) ? convert_in : compute_in, dtype)});
  }
}

void add_elementwise(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"elementwise", name, build}); };
  add("functions", [](Operands& o) -> Values {
    const Value x = o.input(kF32, {1001}) * 8;
    const Value y = abs(o.input(kF32, {1001})) + 0.125;
    return {exp(x), log(y), sqrt(y), sin(x), cos(x), tanh(x), erf(x), power(y, x), atan2(x, y), floor(x), round(x)};
  });
  add("infinities and NaNs", [](Operands& o) -> Values {
    const std::vector<double> edges = {NAN, INFINITY, -INFINITY, 0, -0.0, 1, -2.5};
    const Value a = o.input(Literal::of_reals(kF32, {7, 1}, edges));
    const Value b = o.input(Literal::of_reals(kF32, {1, 7}, edges));
    return {a + b, a * b, a / b, maximum(a, b), a < b, exp(a), cast(a, kF16), cast(a, kI32)};
  });
  add("exact quotients", [](Operands& o) -> Values {
    const auto whole = [](int64_t, double number) { return std::round(500 * number) + 501; };
    const Value a = o.input(o.random(kF32, {1000}, whole));
    const Value b = o.input(o.random(kF32, {1000}, whole));
    return {cast(floor(a * b / b), kI32)};
  });
  add("f16 with broadcasts", [](Operands& o) -> Values {
    const Value x = o.input(kF16, {6, 50, 64});
    return {gelu(x * o.weight(kF16, {64}))};
  });
  add("random numbers", [](Operands& o) -> Values {
    const Value x = o.input(kF32, {33, 65});
    return {x + random_uniform(o.builder, x.shape(), {.seed = 7})};
  });
}

void add_movement(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"movement", name, build}); };
  const auto indices = [](Operands& o, Operands::Extents shape) {
    return o.input(o.random(kI64, std::move(shape), [](int64_t, double number) { return 50 * number; }));
  };
  add("transpose", [](Operands& o) -> Values { return {transpose(o.input(kF32, {3, 70, 129}), {2, 0, 1})}; });
  add("pad, slice and concat", [](Operands& o) -> Values {
    const Value x = o.input(kF16, {21, 35});
    const Value padded = pad(x, {0, 2}, {0, 3}, scalar_like(x, 0.5));
    return {concat({padded, slice(x, 1, {34, 12, -3})}, 1)};
  });
  add("gather", [=](Operands& o) -> Values { return {gather(o.weight(kF16, {50, 72}), indices(o, {3, 17}), 0)}; });
  add("scatter with sums", [=](Operands& o) -> Values {
    const Value data = o.input(kF32, {50, 9});
    const Value places = indices(o, {120, 9});
    return {scatter_elements(data, places, o.input(kF32, {120, 9}), 0, ScalarOp::kAdd)};
  });
}

void add_rows(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"rows", name, build}); };
  add("softmax", [](Operands& o) -> Values { return {softmax(o.input(kF32, {67, 100}) * 4, {1})}; });
  add("long softmax", [](Operands& o) -> Values { return {softmax(o.input(kF32, {2, 32003}) * 4, {1})}; });
  add("f16 layer norm",
      [](Operands& o) -> Values { return {cast(standardize(o.input(kF16, {35, 768}), {1}, 1e-5).result, kF16)}; });
  add("sums of columns", [](Operands& o) -> Values { return {reduce(ScalarOp::kAdd, o.input(kF32, {300, 45}), {0})}; });
  add("i32 sums", [](Operands& o) -> Values { return {reduce(ScalarOp::kAdd, o.input(kI32, {3, 70001}), {1})}; });
  add("argmax",
      [](Operands& o) -> Values { return {position_of_extreme(ScalarOp::kMax, o.input(kF32, {19, 1000}), 1, false)}; });
}

void add_ordering(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"ordering", name, build}); };
  add("scan", [](Operands& o) -> Values { return {accumulate(ScalarOp::kAdd, o.input(kI32, {5, 3001}), 1)}; });
  add("sort", [](Operands& o) -> Values { return {argsort(o.input(kF32, {3, 2500}), 1)}; });
  add("top k", [](Operands& o) -> Values { return {top_k(o.input(kF32, {4, 1000}), 1, 5, true).positions}; });
}

struct MatrixSizes {
  int64_t m;
  int64_t k;
  int64_t n;
};

BuildCase by_weights(DType dtype, MatrixSizes size) {
  return [=](Operands& o) -> Values {
    if (dtype == kI8) {
      const Value x = o.input(kU8, {size.m, size.k});
      return {integer_matmul({x, o.builder.scalar(kU8, 120)}, {o.weight(kI8, {size.k, size.n}), {}})};
    }
    const Value x = o.input(dtype, {size.m, size.k});
    const Value product = matmul(x, o.weight(dtype, {size.k, size.n}));
    return {product + o.weight(dtype, {size.n})};
  };
}

// They are whole 64ths, and reach 127 of them in every four. So rounding blocks of them to 8 bits changes nothing.
Value exact_activations(Operands& o, DType dtype, MatrixSizes size) {
  return o.input(o.random(dtype, {size.m, size.k}, [](int64_t index, double number) {
    return (index % 4 == 1 ? std::copysign(127, number) : std::round(127 * number)) / 64;
  }));
}

BuildCase by_blocks(DType dtype, std::string_view block_type, MatrixSizes size) {
  return [=](Operands& o) -> Values {
    const BlockType& type = *find_block_type(block_type);
    const Literal noise = o.random(kU8, {size.n * size.k / type.elements * type.bytes});
    std::vector<std::byte> bytes(noise.bytes().begin(), noise.bytes().end());
    for (size_t block = 0; block < bytes.size(); block += type.bytes) {
      for (const int place : {type.scale, type.minimum.value_or(type.scale)})
        Scalar::of_real(kF16, 0x1p-12).store(&bytes[block + place]);
    }
    const Value x = exact_activations(o, dtype, size);
    const Literal blocks(kU8, noise.shape(), std::move(bytes));
    const Value weights = quantized_constant(
        o.builder, {.shape = {size.n, size.k}, .codes = blocks, .dtype = dtype, .block_type = &type});
    return {matmul(x, swap_axes(weights, 0, 1))};
  };
}

BuildCase by_quantized_weights(DType dtype, DType code, MatrixSizes size, bool allows_byte_activations) {
  return [=](Operands& o) -> Values {
    const Value x = exact_activations(o, dtype, size);
    const Operands::Extents blocks = {size.n, size.k / kQuantizedBlock};
    const Literal scales = o.random(dtype, blocks, [](int64_t, double number) { return (2 + number) / 64; });
    const Literal zero_points =
        o.random(kU8, blocks, [&](int64_t, double number) { return code == kU8 ? 128 : 8 + 3 * number; });
    const Value weights = quantized_constant(
        o.builder, {.code = code,
                    .shape = {size.n, size.k},
                    .codes = o.random(kU8, {packed_bytes(code, size.n * size.k)}),
                    .scaling = {{{1, kQuantizedBlock}, scales, zero_points, allows_byte_activations}},
                    .dtype = dtype});
    return {matmul(x, swap_axes(weights, 0, 1))};
  };
}

void add_gemms(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"gemm", name, build}); };
  add("f32", by_weights(kF32, {150, 100, 75}));
  add("bf16", by_weights(kBF16, {70, 96, 80}));
  add("f16 with odd sizes", by_weights(kF16, {67, 83, 45}));
  add_on_each_engine(cases, "gemm", "f16", by_weights(kF16, {256, 256, 384}));
  add("f16 with a long K", by_weights(kF16, {40, 4096, 64}));
  add("f32 batches of transposed inputs", [](Operands& o) -> Values {
    const Value left = swap_axes(o.input(kF32, {3, 52, 70}), 1, 2);
    return {matmul(left, swap_axes(o.input(kF32, {3, 60, 52}), 1, 2))};
  });
  add("f16 batches of inputs", [](Operands& o) -> Values {
    const Value left = o.input(kF16, {3, 72, 64});
    return {matmul(left, o.input(kF16, {3, 64, 88}))};
  });
  cases.push_back(
      {.family = "gemm", .name = "f16 with open rows", .build = by_weights(kF16, {45, 64, 96}), .has_open_rows = true});
  add("int8", by_weights(kI8, {100, 192, 72}));
  cases.push_back({"gemm", "int8, without cooperative matrices", by_weights(kI8, {100, 192, 72}), without_fragments});
  add("f32 by 4 bits", by_quantized_weights(kF32, kU4, {70, 256, 72}, false));
  add("f16 by 4 bits", by_quantized_weights(kF16, kU4, {70, 256, 72}, false));
  add("f16 by 8 bits", by_quantized_weights(kF16, kU8, {70, 256, 72}, false));
  add("f32 as bytes by 4 bits", by_quantized_weights(kF32, kU4, {70, 256, 72}, true));
  add("f32 as bytes by 8 bits", by_quantized_weights(kF32, kU8, {70, 256, 72}, true));
  const BuildCase halves_as_bytes = by_quantized_weights(kF16, kU4, {70, 256, 72}, true);
  add("f16 as bytes by 4 bits", halves_as_bytes);
  cases.push_back({"gemm", "f16 as bytes by 4 bits, without cooperative matrices", halves_as_bytes, without_fragments});
  add_on_each_engine(cases, "gemm", "f16 by Q5_K", by_blocks(kF16, "q5_k", {70, 512, 72}));
  add("f16 by Q6_K", by_blocks(kF16, "q6_k", {20, 512, 72}));
}

void add_matvecs(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"matvec", name, build}); };
  add("f32", by_weights(kF32, {1, 500, 131}));
  add("f16", by_weights(kF16, {1, 1024, 200}));
  add("f16 with four rows", by_weights(kF16, {4, 512, 72}));
  add("bf16", by_weights(kBF16, {2, 512, 72}));
  add("int8", by_weights(kI8, {1, 512, 72}));
  add("f32 by 4 bits", by_quantized_weights(kF32, kU4, {1, 1024, 100}, true));
  add("f16 by 8 bits", by_quantized_weights(kF16, kU8, {3, 512, 100}, false));
  add("f32 by Q4_K", by_blocks(kF32, "q4_k", {1, 2048, 100}));
  add("f32 by Q3_K", by_blocks(kF32, "q3_k", {2, 2048, 40}));
  add("f32 by IQ4_XS", by_blocks(kF32, "iq4_xs", {1, 1024, 40}));
  add("f16 after a norm", [](Operands& o) -> Values {
    const Value x = cast(standardize_about_zero(o.input(kF16, {1, 576}), {1}, 1e-5).result, kF16);
    return {matmul(x, o.weight(kF16, {576, 192}))};
  });
}

Window square_window(int64_t size, int64_t stride) {
  const WindowAxis axis{.size = size, .stride = stride, .pad_before = size / 2, .pad_after = size / 2};
  return {axis, axis};
}

struct ConvolutionSizes {
  int64_t channels;
  int64_t outputs;
  int64_t window = 3;
  int64_t stride = 1;
  int64_t groups = 1;
};

BuildCase convolve_image(DType dtype, ConvolutionSizes size) {
  return [=](Operands& o) -> Values {
    const Value x = o.input(dtype == kI8 ? kU8 : dtype, {2, 15, 18, size.channels});
    const Value filter = o.weight(dtype, {size.window, size.window, size.channels / size.groups, size.outputs});
    return {relu(convolution(x, filter, square_window(size.window, size.stride), size.groups))};
  };
}

void add_windows(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"convolution", name, build}); };
  add("f32", convolve_image(kF32, {20, 36}));
  add_on_each_engine(cases, "convolution", "f16", convolve_image(kF16, {32, 64}));
  add("f16 of three channels", convolve_image(kF16, {.channels = 3, .outputs = 32, .window = 7, .stride = 2}));
  add("f32 in groups", convolve_image(kF32, {.channels = 24, .outputs = 48, .groups = 3}));
  add("int8", convolve_image(kI8, {16, 40}));
  add("f32 depthwise", convolve_image(kF32, {.channels = 22, .outputs = 22, .stride = 2, .groups = 22}));
  add("f16 depthwise", convolve_image(kF16, {.channels = 48, .outputs = 48, .window = 5, .groups = 48}));
  for (const auto& [op, dtype] : {std::pair(ScalarOp::kMax, kF16), std::pair(ScalarOp::kAdd, kF32)}) {
    cases.push_back({"pool", fmt::format("{} {}", dtype, op), [op, dtype](Operands& o) -> Values {
                       return {pool(op, o.input(dtype, {2, 15, 18, 24}), square_window(3, 2))};
                     }});
  }
}

enum class Hiding : uint8_t { kNone, kCausal, kMask };

// Four query heads share two heads of keys and values.
BuildCase attend(DType dtype, int64_t queries, int64_t keys, int64_t head_size, Hiding hiding) {
  return [=](Operands& o) -> Values {
    const Value q = o.input(dtype, {1, 4, queries, head_size});
    const Value k = o.input(dtype, {1, 2, keys, head_size});
    const Value v = o.input(dtype, {1, 2, keys, head_size});
    AttentionOptions options{.scale = 0.5};  // large enough that the keys' weights differ
    if (hiding == Hiding::kCausal) {
      options.keys_after = 0;
      options.offset = keys - queries;
    }
    if (hiding == Hiding::kMask) options.mask = o.input(kBool, {1, 1, queries, keys});
    return {attention(q, k, v, options)};
  };
}

// With dropout. The gradients of the keys and the values walk the scores the other way.
BuildCase train_attention(DType dtype) {
  return [=](Operands& o) -> Values {
    const auto input = [&](int64_t rows) { return o.input(dtype, {1, 2, rows, 32}); };
    const Value q = input(70), k = input(90), v = input(90), gradient = input(70);
    TrainedAttention attention(q, k, v, 0.5, /*is_causal=*/true, std::nullopt);
    attention.drop_out(0.25, o.builder.scalar(kI32, 1), o.builder.scalar(kI32, 2));
    const Value result = attention.result();
    return {result, cast(attention.gradients(gradient, result).of_keys, dtype)};
  };
}

void add_attention(Cases& cases) {
  const auto add = [&](const char* name, const BuildCase& build) { cases.push_back({"attention", name, build}); };
  add("f32 flash", attend(kF32, 70, 90, 32, Hiding::kNone));
  add_on_each_engine(cases, "attention", "f16 causal flash", attend(kF16, 100, 150, 64, Hiding::kCausal));
  add("bf16 causal flash", attend(kBF16, 100, 150, 64, Hiding::kCausal));
  add("f16 flash with a mask", attend(kF16, 50, 77, 40, Hiding::kMask));
  add("f16 flash of head size 128", attend(kF16, 64, 128, 128, Hiding::kNone));
  add("f32 gradient", train_attention(kF32));
  add("f16 gradient", train_attention(kF16));
  add("f32 decode", attend(kF32, 1, 77, 64, Hiding::kMask));
  add("f16 decode of many keys", attend(kF16, 1, 2000, 128, Hiding::kCausal));
}

void add_submits(Cases& cases) {
  cases.push_back({"submits", "a loop", [](Operands& o) -> Values {
                     const auto step = [](Value, const Values& carried, const Values& fixed) -> Values {
                       return {tanh(carried[0] + fixed[0])};
                     };
                     const Value start = o.input(kF32, {300});
                     return repeat(o.builder, 40, {start}, {o.input(kF32, {300})}, step);
                   }});
  cases.push_back({"submits", "ranges of a grid",
                   [](Operands& o) -> Values { return {softmax(o.input(kF32, {1500, 512}), {1})}; },
                   with_shortest_submits});
}

}  // namespace

Value Operands::input(Literal elements) {
  inputs_.push_back(std::move(elements));
  return parameters_.empty() ? builder.constant(inputs_.back()) : parameters_.at(inputs_.size() - 1);
}

Literal Operands::random(DType dtype, Extents shape) {
  if (is_float(dtype)) return random(dtype, std::move(shape), [](int64_t, double number) { return number; });
  return periodic(dtype, std::move(shape), [&](int64_t) {
    return Scalar::of_integer(dtype, static_cast<int64_t>(dtype == kBool ? bits_() % 2 : bits_()));
  });
}

Literal Operands::random(DType dtype, Extents shape, const std::function<double(int64_t, double)>& map) {
  return periodic(dtype, std::move(shape), [&](int64_t index) {
    return Scalar::of_real(dtype, map(index, std::ldexp(static_cast<double>(static_cast<int64_t>(bits_())), -63)));
  });
}

std::vector<DeviceCase> list_device_cases() {
  Cases cases;
  for (const auto add : {add_types, add_elementwise, add_movement, add_rows, add_ordering, add_gemms, add_matvecs,
                         add_windows, add_attention, add_submits}) {
    add(cases);
  }
  return cases;
}

}  // namespace pumice::diagnostics
