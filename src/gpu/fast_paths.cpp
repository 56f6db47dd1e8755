// The optional instructions that kernels use where a device has them, and a trial of each.
#include "gpu/fast_paths.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <span>

#include "base/dtype.hpp"
#include "base/log.hpp"
#include "gpu/emit/opencl.hpp"
#include "gpu/emit/spirv.hpp"
#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/tiles.hpp"
#include "gpu/lang/kernel.hpp"
#include "pumice/errors.hpp"

namespace pumice::gpu {
namespace {

/// A kernel of one workgroup, with its input and the output that is expected of it. Each trial adds a part.
class Probe {
 public:
  static constexpr int kThreads = 128;  // which every device allows
  using WordOf = std::function<uint32_t(int index)>;

  explicit Probe(hal::Device& device, DType fragment_dtype = DType::kF16) : device(device), target(device.target()) {
    target.fragment_dtype = fragment_dtype;
  }

  hal::Device& device;
  Target target;
  Kernel k{kThreads};
  Grid workgroup = {0, 0, 0};  ///< Its place in the grid.
  bool has_failed = false;     ///< In a trial that needed a kernel of its own.

  Memory input(Type element = Type::kU32) { return k.buffer(0, element); }
  Memory output(Type element = Type::kU32) { return k.buffer(1, element); }

  // These two append words, and give the index of the first.
  int add_input(int count, const WordOf& word) { return append(input_, count, word); }
  int add_output(int count, const WordOf& word) { return append(expected_, count, word); }

  /// A value for each thread, of which the driver's compiler knows nothing.
  Expr given(const WordOf& word, Type type = Type::kU32) {
    return bitcast(input()[k.thread() + add_input(kThreads, word)], type);
  }
  /// Says what `value` must be in each thread.
  void expect(Expr value, const WordOf& word) {
    output().store(k.thread() + add_output(kThreads, word), bitcast(value, Type::kU32));
  }

  bool passes() {
    if (has_failed) return false;
    std::vector<uint32_t> found = expected_;
    for (uint32_t& word : found) word = ~word;  // so that one which is never written shows
    const hal::Dispatch dispatch{build(), {upload(input_), upload(found)}, {1, 1, 1}, workgroup};
    device.submit(std::array{device.record({dispatch})})->wait();
    device.read(dispatch.bindings[1], std::as_writable_bytes(std::span(found)));
    return found == expected_;
  }

 private:
  static int append(std::vector<uint32_t>& words, int count, const WordOf& word) {
    for (int index = 0; index < count; ++index) words.push_back(word(index));
    return static_cast<int>(words.size()) - count;
  }

  std::shared_ptr<hal::Program> build() const {
    if (target.kind == Target::Kind::kOpenCl) return device.build({"probe", emit_opencl(k.ir(), 2, target)});
    return device.build({"probe", SpirvKernel{emit_spirv(k.ir(), target), 2, k.ir().uses_subgroups()}});
  }

  // Mapped memory takes no staging buffer to reach.
  hal::BufferRange upload(std::span<const uint32_t> words) const {
    const hal::BufferRange range{device.allocate(words.size_bytes(), hal::Memory::kReadback), 0, words.size_bytes()};
    device.write(range, std::as_bytes(words));
    return range;
  }

  std::vector<uint32_t> input_;
  std::vector<uint32_t> expected_;
};

/// Bits that look random, and differ from stream to stream.
uint32_t noise(int index, uint32_t stream = 0) {
  uint32_t bits = (static_cast<uint32_t>(index) + 1) * 0x9E3779B1 + stream * 0x85EBCA77;
  bits = (bits ^ bits >> 15) * 0x2C1B3C6D;
  return bits ^ bits >> 13;
}

Probe::WordOf noise_of(uint32_t stream) {
  return [stream](int index) { return noise(index, stream); };
}

/// Whole numbers that f16 and bf16 hold. Sums of their products are exact in f32, in any order, and would not be in
/// f16.
float whole_number(int index, uint32_t stream) { return static_cast<float>(noise(index, stream) % 511) - 255; }

uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
uint32_t two_halves(float low, float high, DType dtype = DType::kF16) {
  return static_cast<uint32_t>(Scalar::of_real(dtype, low).bits() | Scalar::of_real(dtype, high).bits() << 16);
}

void try_plain_arithmetic(Probe& probe) {
  probe.expect(probe.given(noise_of(0)) * 3 + probe.k.thread(), [](int t) { return noise(t) * 3 + t; });
}

void try_ranges(Probe& probe) {
  probe.workgroup = {5, 3, 0};
  for (int axis = 0; axis < 3; ++axis)
    probe.expect(probe.k.workgroup(axis), [&](int) { return probe.workgroup[axis]; });
}

void try_subgroups(Probe& probe) {
  for (const Type type : {Type::kU32, Type::kF32}) {
    const Expr own = probe.given([](int t) { return bits_of(static_cast<float>(t) + 0.5F); }, type);
    for (int mask = 1; mask < probe.target.subgroup_size; mask *= 2)
      probe.expect(shuffle_xor(own, mask), [&](int t) { return bits_of(static_cast<float>(t ^ mask) + 0.5F); });
  }
}

// The operands of a fragment multiply are streams 0 and 1, each with K as its fast axis.
Scalar fragment_element(const Target& target, int index, uint32_t stream) {
  const float number = whole_number(index, stream);
  return Scalar::of_real(target.fragment_dtype, target.fragment_dtype == DType::kI8 ? std::floor(number / 2) : number);
}

uint32_t fragment_word(const Target& target, int index, uint32_t stream) {
  const int fields = fragment_tiles(target).per_word(), bits = 32 / fields;
  uint32_t word = 0;
  for (int field = 0; field < fields; ++field)
    word |= (fragment_element(target, index * fields + field, stream).bits() & ((1U << bits) - 1)) << field * bits;
  return word;
}

uint32_t fragment_product(const Target& target, int row, int column) {
  const int depth = target.fragment.value_or(FragmentShape{}).k;
  double sum = 0;
  for (int k = 0; k < depth; ++k)
    sum += fragment_element(target, row * depth + k, 0).real() * fragment_element(target, column * depth + k, 1).real();
  return target.fragment_dtype == DType::kI8 ? static_cast<int32_t>(sum) : bits_of(static_cast<float>(sum));
}

Expr multiply_from_zero(Kernel& k, Expr left, Expr right) {
  return k.add(Op::kMultiplyFragments, Type::kSumFragment, {left, right, k.constant(Type::kSumFragment, 0)});
}

void try_cooperative_matrices(Probe& probe) {
  Kernel& k = probe.k;
  const FragmentShape shape = probe.target.fragment.value_or(FragmentShape{});
  const int pitch = shape.k / fragment_tiles(probe.target).per_chunk();
  const auto stage = [&](int lines, uint32_t stream) {
    const int chunks = lines * pitch;
    const int first = probe.add_input(4 * chunks, [&](int word) { return fragment_word(probe.target, word, stream); });
    const Memory tile = k.shared(Type::kU32x4, chunks);
    k.loop(k.thread(), chunks, k.threads(),
           [&](Expr chunk) { tile.store(chunk, probe.input(Type::kU32x4)[chunk + first / 4]); });
    return tile;
  };
  const Memory left = stage(shape.m, 0);
  const Memory right = stage(shape.n, 1);
  const int chunks = shape.m * shape.n / 4;
  const Memory sums = k.shared(Type::kU32x4, chunks);
  k.barrier();
  k.when(k.thread() < probe.target.subgroup_size, [&] {
    sums.store_fragment(0, shape.n / 4,
                        multiply_from_zero(k, left.load_fragment(Type::kLeftFragment, 0, pitch, false),
                                           right.load_fragment(Type::kRightFragment, 0, pitch, true)));
  });
  k.barrier();
  const int first =
      probe.add_output(4 * chunks, [&](int i) { return fragment_product(probe.target, i / shape.n, i % shape.n); });
  k.loop(k.thread(), chunks, k.threads(),
         [&](Expr chunk) { probe.output(Type::kU32x4).store(chunk + first / 4, sums[chunk]); });
}

void try_fragment_layout(Probe& probe) {
  const std::optional<FragmentLayout> found = find_fragment_layout(probe.device);
  if (!found) return;  // then no kernel relies on one
  const FragmentLayout& layout = *found;
  const auto line_of = [&](int thread, FragmentLayout::Place place) {
    return static_cast<int>(layout.across(thread / layout.lanes % layout.lane_groups, place.line).known().value_or(0));
  };
  const auto item_of = [&](int thread, FragmentLayout::Place place) {
    return static_cast<int>(layout.along(thread % layout.lanes, place.item).known().value_or(0));
  };
  const auto compose = [&](Type type, std::span<const FragmentLayout::Place> places, uint32_t stream) {
    std::vector<Half> elements;
    for (size_t i = 0; i < places.size(); i += 2) {
      const Expr word = probe.given([&](int t) {
        const auto at = [&](FragmentLayout::Place place) {
          return whole_number(line_of(t, place) * layout.size + item_of(t, place), stream);
        };
        return two_halves(at(places[i]), at(places[std::min(i + 1, places.size() - 1)]), probe.target.fragment_dtype);
      });
      elements.push_back({word, 0});
      if (i + 1 < places.size()) elements.push_back({word, 1});
    }
    return compose_fragment(type, elements);
  };
  const Expr left = compose(Type::kLeftFragment, layout.left, 0);
  const Expr sum = multiply_from_zero(probe.k, left, compose(Type::kRightFragment, layout.right, 1));
  for (const FragmentLayout::Place place : layout.sum) {
    probe.expect(layout.element(sum, place),
                 [&](int t) { return fragment_product(probe.target, line_of(t, place), item_of(t, place)); });
  }
}

void try_half_dots(Probe& probe) {
  const auto pair = [&](uint32_t stream) {
    return probe.given([&](int t) { return two_halves(whole_number(t, stream), whole_number(t, stream + 1)); });
  };
  const Expr a = pair(0);
  const Expr b = pair(2);
  const Expr sum = probe.given([](int t) { return bits_of(whole_number(t, 4) + 0.5F); }, Type::kF32);
  probe.expect(dot(Dot::kHalves, a, b, sum), [](int t) {
    return bits_of(whole_number(t, 0) * whole_number(t, 2) + whole_number(t, 1) * whole_number(t, 3) +
                   whole_number(t, 4) + 0.5F);
  });
}

template <Dot Kind, typename LeftByte>
void try_byte_dots(Probe& probe) {
  const Expr a = probe.given(noise_of(0));
  const Expr b = probe.given(noise_of(1));
  probe.expect(dot(Kind, a, b, probe.given([](int t) { return noise(t, 2) >> 8; }, Type::kI32)), [](int t) {
    uint32_t sum = noise(t, 2) >> 8;
    for (int shift = 0; shift < 32; shift += 8)
      sum += static_cast<LeftByte>(noise(t, 0) >> shift) * static_cast<int8_t>(noise(t, 1) >> shift);
    return sum;
  });
}

// Neighbouring threads write the parts of one word.
template <Type Element>
void try_narrow_storage(Probe& probe) {
  constexpr int kPerWord = 4 / bytes_of(Element);
  const int from = probe.add_input(Probe::kThreads / kPerWord, noise_of(0));
  const Expr element = probe.input(Element)[probe.k.thread() + from * kPerWord];
  probe.expect(element, [](int t) {
    constexpr int kBits = 8 * bytes_of(Element);
    return noise(t / kPerWord) >> (t % kPerWord * kBits) & ((1U << kBits) - 1);
  });
  const int to = probe.add_output(Probe::kThreads / kPerWord, [](int word) { return ~noise(word); });
  probe.output(Element).store(probe.k.thread() + to * kPerWord, ~element);
}

template <typename Number>
Expr given_wide(Probe& probe, Type type, Number (*number)(int thread)) {
  const auto half = [&](int shift) {
    return probe.given([&](int t) { return static_cast<uint32_t>(std::bit_cast<uint64_t>(number(t)) >> shift); });
  };
  const Expr low = half(0);
  return bitcast(Kernel::apply(Op::kCompose, {low, half(32)}, Type::kU32x2), type);
}

template <typename Function>
void expect_wide(Probe& probe, Expr value, const Function& number) {
  for (int half = 0; half < 2; ++half) {
    probe.expect(extract(bitcast(value, Type::kU32x2), half),
                 [&](int t) { return static_cast<uint32_t>(std::bit_cast<uint64_t>(number(t)) >> 32 * half); });
  }
}

void try_wide_integers(Probe& probe) {
  constexpr auto kA = +[](int t) { return uint64_t{noise(t, 0)} << 32 | noise(t, 1); };
  constexpr auto kB = +[](int t) { return (uint64_t{noise(t, 2)} << 32 | noise(t, 3)) >> (t % 48) | 1; };
  const Expr a = given_wide(probe, Type::kU64, kA);
  const Expr b = given_wide(probe, Type::kU64, kB);
  expect_wide(probe, a * b + a, [&](int t) { return kA(t) * kB(t) + kA(t); });
  expect_wide(probe, a / b, [&](int t) { return kA(t) / kB(t); });
  const Expr x = bitcast(a, Type::kI64);
  const Expr y = bitcast(b, Type::kI64);
  expect_wide(probe, min(x, y) >> (y & 63), [&](int t) {
    return std::min(static_cast<int64_t>(kA(t)), static_cast<int64_t>(kB(t))) >> (kB(t) & 63);
  });
}

// Every result has under 53 bits, so none is rounded.
void try_doubles(Probe& probe) {
  constexpr auto kA = +[](int t) { return noise(t, 0) / 1024.0; };
  constexpr auto kB = +[](int t) { return (noise(t, 1) >> 12) - 500000.5; };
  const Expr a = given_wide(probe, Type::kF64, kA);
  const Expr b = given_wide(probe, Type::kF64, kB);
  expect_wide(probe, a * b, [&](int t) { return kA(t) * kB(t); });
  expect_wide(probe, floor(a - b), [&](int t) { return std::floor(kA(t) - kB(t)); });
}

// The result is the error of rounding a square, which is 0 if the square is rounded first.
void try_fused_multiply_add(Probe& probe) {
  const auto number = [](int t) { return std::bit_cast<float>(bits_of(1) | noise(t) >> 9 | 1); };
  const auto square = [&](int t) { return static_cast<double>(number(t)) * number(t); };
  const Expr x = probe.given([&](int t) { return bits_of(number(t)); }, Type::kF32);
  const Expr rounded = probe.given([&](int t) { return bits_of(static_cast<float>(square(t))); }, Type::kF32);
  probe.expect(fma(x, x, -rounded),
               [&](int t) { return bits_of(std::fma(number(t), number(t), -static_cast<float>(square(t)))); });
}

// From the subnormals of f16 to beyond its range, with ties in every second thread.
void try_packing_halves(Probe& probe) {
  const auto number = [](int t) {
    const uint32_t fraction = t % 2 == 0 ? noise(t) >> 9 : (noise(t) >> 22) << 13 | 1 << 12;
    return std::ldexp(std::bit_cast<float>(bits_of(1) | fraction), t % 43 - 25);
  };
  const Expr x = probe.given([&](int t) { return bits_of(number(t)); }, Type::kF32);
  probe.expect(Kernel::apply(Op::kPackHalves, {x, -x}, Type::kU32),
               [&](int t) { return two_halves(number(t), -number(t)); });
}

// A kernel's fragments all hold one type.
void try_bf16_matrices(Probe& outer) {
  Probe probe(outer.device, DType::kBF16);
  try_cooperative_matrices(probe);
  if (probe.target.fast_paths.fragment_layout) try_fragment_layout(probe);
  if (!probe.passes()) outer.has_failed = true;
}

void try_byte_matrices(Probe& outer) {
  Probe probe(outer.device);
  probe.target = with_byte_fragments(probe.target);
  try_cooperative_matrices(probe);
  if (!probe.passes()) outer.has_failed = true;
}

struct FastPath {
  std::string_view name;
  bool (*is_on)(const Target&);
  void (*switch_off)(Target&);
  void (*add_trial)(Probe&);
};

bool has_own_fragments(const Target& target) {
  const auto [m, n, k] = target.fragment.value_or(FragmentShape{1, 1, 1});
  return m % 8 == 0 && n % 8 == 0 && k % 8 == 0 && !target.emulates_fragments;
}

// Each comes after those that it rests on.
constexpr auto kFastPaths = std::to_array<FastPath>({
    {"ranges of a grid", [](const Target& t) { return t.runs_ranges; }, [](Target& t) { t.runs_ranges = false; },
     try_ranges},
    {"subgroups", [](const Target& t) { return t.subgroup_size > 1; },
     [](Target& t) {
       t.subgroup_size = 1;
       t.fragment.reset();
     },
     try_subgroups},
    {"8-bit storage", [](const Target& t) { return t.storage_8bit; }, [](Target& t) { t.storage_8bit = false; },
     try_narrow_storage<Type::kU8>},
    {"16-bit storage", [](const Target& t) { return t.storage_16bit; },
     [](Target& t) {
       t.storage_16bit = false;
       t.fragment.reset();
     },
     try_narrow_storage<Type::kU16>},
    {"64-bit integers", [](const Target& t) { return t.int64; }, [](Target& t) { t.int64 = false; }, try_wide_integers},
    {"f64", [](const Target& t) { return t.float64; }, [](Target& t) { t.float64 = false; }, try_doubles},
    {"fused multiply-add", [](const Target& t) { return t.multiply_add == MultiplyAdd::kFused; },
     [](Target& t) { t.multiply_add = MultiplyAdd::kUnknown; }, try_fused_multiply_add},
    {"rounding to f16", [](const Target& t) { return t.packs_halves_to_nearest || t.controls_halves; },
     [](Target& t) { t.packs_halves_to_nearest = t.controls_halves = false; }, try_packing_halves},
    {"f16 dot products", [](const Target& t) { return t.dots.halves; }, [](Target& t) { t.dots.halves = false; },
     try_half_dots},
    {"i8 dot products", [](const Target& t) { return t.dots.signed_bytes; },
     [](Target& t) { t.dots.signed_bytes = false; }, try_byte_dots<Dot::kSignedBytes, int8_t>},
    {"u8 by i8 dot products", [](const Target& t) { return t.dots.mixed_bytes; },
     [](Target& t) { t.dots.mixed_bytes = false; }, try_byte_dots<Dot::kMixedBytes, uint8_t>},
    {"cooperative matrices", has_own_fragments, [](Target& t) { t.fragment.reset(); }, try_cooperative_matrices},
    {"fragment layout", [](const Target& t) { return has_own_fragments(t) && t.fast_paths.fragment_layout; },
     [](Target& t) { t.fast_paths.fragment_layout = false; }, try_fragment_layout},
    {"bf16 matrices", [](const Target& t) { return has_own_fragments(t) && t.has_bf16_fragments; },
     [](Target& t) { t.has_bf16_fragments = false; }, try_bf16_matrices},
    {"i8 matrices", [](const Target& t) { return has_own_fragments(t) && t.byte_fragment; },
     [](Target& t) { t.byte_fragment.reset(); }, try_byte_matrices},
});

bool trials_pass(hal::Device& device, std::span<const FastPath> paths) try {
  Probe probe(device);
  try_plain_arithmetic(probe);
  for (const FastPath& path : paths) {
    if (path.is_on(probe.target)) path.add_trial(probe);
  }
  return probe.passes();
} catch (const UnsupportedError& error) {
  log_message(LogLevel::kDebug, error.what());
  return false;
}

}  // namespace

std::vector<std::string> list_fast_paths(const Target& target) {
  std::vector<std::string> names;
  for (const FastPath& path : kFastPaths) {
    if (path.is_on(target)) names.emplace_back(path.name);
  }
  return names;
}

std::optional<std::vector<std::string>> find_faulty_fast_paths(hal::Device& device) {
  std::vector<std::string> faulty;
  if (trials_pass(device, kFastPaths)) return faulty;
  if (!trials_pass(device, {})) return std::nullopt;
  Target left = device.target();
  for (const FastPath& path : kFastPaths) {
    if (!path.is_on(left) || trials_pass(device, {&path, 1})) continue;
    faulty.emplace_back(path.name);
    path.switch_off(left);
  }
  return faulty;
}

void switch_off(std::string_view fast_path, Target& target) {
  for (const FastPath& path : kFastPaths) {
    if (path.name == fast_path) path.switch_off(target);
  }
}

}  // namespace pumice::gpu
