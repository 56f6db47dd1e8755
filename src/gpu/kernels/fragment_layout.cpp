// Which thread of a subgroup holds which element of a cooperative-matrix fragment.
#include "gpu/kernels/fragment_layout.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/log.hpp"
#include "gpu/emit/spirv.hpp"
#include "pumice/errors.hpp"

namespace pumice::gpu {
namespace {

constexpr std::array kFragmentTypes{Type::kLeftFragment, Type::kRightFragment, Type::kSumFragment};

// Loads each type of fragment from a matrix whose elements count up along its lines. Each thread then reports, for each
// type, how many elements it has and as many of them as an even share is.
KernelIr make_probe(int size, int threads) {
  Kernel k(threads);
  const int share = size * size / threads;
  const Memory halves = k.shared(Type::kU32x4, size * size / 8);
  const Memory floats = k.shared(Type::kU32x4, size * size / 4);
  const auto fill = [&](Memory memory, int per_word) {
    k.loop(k.thread(), size * size / (4 * per_word), threads, [&](Expr chunk) {
      std::vector<Expr> words;
      for (int word = 0; word < 4; ++word) {
        const Expr number = convert((chunk * 4 + word) * per_word, Type::kF32);
        words.push_back(per_word == 1 ? bitcast(number, Type::kU32)
                                      : Kernel::apply(Op::kPackHalves, {number, number + 1.0}, Type::kU32));
      }
      memory.store(chunk, k.add(Op::kCompose, Type::kU32x4, words));
    });
  };
  fill(halves, 2);
  fill(floats, 1);
  k.barrier();

  const Memory report = k.buffer(0, Type::kU32);
  Expr next = k.thread() * (share + 1);
  for (const Type type : kFragmentTypes) {
    const Expr fragment = type == Type::kSumFragment
                              ? floats.load_fragment(type, 0, size / 4, false)
                              : halves.load_fragment(type, 0, size / 8, type == Type::kRightFragment);
    report.store(next, k.add(Op::kFragmentLength, Type::kU32, {fragment}));
    for (int i = 0; i < share; ++i)
      report.store(next + 1 + i, convert(k.add(Op::kExtract, Type::kF32, {fragment}, i), Type::kU32));
    next = next + threads * (share + 1);
  }
  return k.ir();
}

// Whether the layout explains the report. It fills `places` from the first thread's part, and checks every thread's.
bool explain(const FragmentLayout& layout, std::span<const uint32_t> report,
             std::vector<FragmentLayout::Place>& places) {
  const int share = layout.lines() * layout.items();
  for (int element = 0; element < share; ++element) {
    const int number = static_cast<int>(report[1 + element] % (layout.size * layout.size));
    const int along = number % layout.size;
    places.push_back({number / layout.size / layout.lane_groups,
                      along % layout.run + along / (layout.run * layout.lanes) * layout.run});
  }
  std::vector<bool> seen(static_cast<size_t>(layout.size) * layout.size);
  for (int thread = 0; thread < layout.lane_groups * layout.lanes; ++thread, report = report.subspan(share + 1)) {
    if (std::cmp_not_equal(report[0], share)) return false;
    for (int element = 0; element < share; ++element) {
      const auto [line, item] = places[element];
      const uint32_t number = report[1 + element];
      const Expr expected =
          layout.across(thread / layout.lanes, line) * layout.size + layout.along(thread % layout.lanes, item);
      if (expected.known() != number || number >= seen.size() || seen[number]) return false;
      seen[number] = true;
    }
  }
  return true;
}

std::vector<uint32_t> run_probe(hal::Device& device, int size, int threads) {
  std::vector<uint32_t> report(kFragmentTypes.size() * (size * size + threads));
  const uint64_t bytes = report.size() * sizeof(uint32_t);
  const hal::BufferRange buffer{device.allocate(bytes, hal::Memory::kReadback), 0, bytes};
  const SpirvKernel kernel{emit_spirv(make_probe(size, threads), device.target()), 1, true};
  const hal::Dispatch dispatch{device.build({"fragment layout", kernel}), {buffer}};
  device.submit(std::array{device.record({dispatch})})->wait();
  device.read(buffer, std::as_writable_bytes(std::span(report)));
  return report;
}

}  // namespace

Expr compose_fragment(Type type, std::span<const Half> elements) {
  std::vector<Expr> words;
  uint64_t halves = 0;
  for (const auto& [word, which] : elements) {
    halves |= static_cast<uint64_t>(which) << words.size();
    words.push_back(word);
  }
  return Kernel::of({words[0]}).add(Op::kCompose, type, words, halves);
}

Expr FragmentLayout::element(Expr fragment, Place place) const {
  const auto found =
      std::ranges::find_if(sum, [&](Place one) { return one.line == place.line && one.item == place.item; });
  return Kernel::of({fragment}).add(Op::kExtract, Type::kF32, {fragment}, found - sum.begin());
}

std::optional<FragmentLayout> find_fragment_layout(hal::Device& device) {
  const auto [size, n, k] = device.target().fragment.value_or(FragmentShape{});
  const int threads = device.target().subgroup_size;
  if ((size != 8 && size != 16) || n != size || k != size || size * size % threads != 0) return std::nullopt;
  std::vector<uint32_t> report;
  try {
    report = run_probe(device, size, threads);
  } catch (const UnsupportedError& error) {
    log_message(LogLevel::kWarning, error.what());
    return std::nullopt;
  }
  const size_t each = report.size() / kFragmentTypes.size();
  // A lane's items must fit a chunk of eight.
  for (int lanes = std::max(size / 8, threads / size); lanes <= std::min(size, threads); lanes *= 2) {
    for (int run = 1; run * lanes <= size; run *= 2) {
      FragmentLayout layout{size, threads / lanes, lanes, run};
      const std::span<const uint32_t> all(report);
      if (explain(layout, all, layout.left) && explain(layout, all.subspan(each), layout.right) &&
          explain(layout, all.subspan(2 * each), layout.sum)) {
        return layout;
      }
    }
  }
  log_message(LogLevel::kDebug, "the device's fragments have a layout of an unknown form");
  return std::nullopt;
}

}  // namespace pumice::gpu
