// The promises of hal.hpp, checked on every driver. PUMICE_TEST_DEVICES adds URIs, such as a real GPU's.
#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "base/system.hpp"
#include "fixture.hpp"
#include "hal/options.hpp"
#include "hal/registry.hpp"
#include "hal/uri.hpp"

namespace pumice::hal::testing {
namespace {

constexpr size_t kCount = 1024;
constexpr size_t kBytes = kCount * sizeof(uint32_t);
constexpr std::array kMemories = {Memory::kDevice, Memory::kUpload, Memory::kReadback};

class Conformance : public ValidatedTest, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    ValidatedTest::SetUp();
    uri = GetParam();
    if (uri == "swiftshader") {
      const std::optional<int> id = find_device(*find_driver("vulkan"), "SwiftShader");
      if (!id && os::environment_variable("CI").empty()) GTEST_SKIP() << "SwiftShader is missing";
      ASSERT_TRUE(id) << "SwiftShader is missing";
      uri = format_uri("vulkan", id.value_or(0));
    }
    device = open_device(uri);
  }

  void TearDown() override {
    if (device) {
      EXPECT_EQ(device->memory_stats().live_buffers, 0U);
    }
    device.reset();
    ValidatedTest::TearDown();
  }

  BufferRange blank(Memory memory = Memory::kDevice) const { return whole(device->allocate(kBytes, memory)); }

  std::string uri;
  std::shared_ptr<Device> device;
  const Words left = pattern(kCount, 1);
  const Words right = pattern(kCount, 2);
};

void on_threads(uint32_t count, const std::function<void(uint32_t)>& task) {
  std::vector<std::jthread> threads;
  for (uint32_t index = 0; index < count; ++index) threads.emplace_back(task, index);
}

TEST_P(Conformance, DescribesItself) {
  EXPECT_FALSE(device->info().name.empty());
  EXPECT_GT(device->info().memory_bytes, 0U);
  EXPECT_GT(device->memory_stats().budget_bytes, 0U);
  EXPECT_GE(device->target().cores, 1);
  EXPECT_LE(device->target().max_binding_bytes, device->target().max_buffer_bytes);
  EXPECT_FALSE(device->is_lost());
}

TEST_P(Conformance, BytesComeBackFromEveryMemory) {
  // The longest spans several staging chunks, and ends inside one.
  for (const size_t count : {size_t{0}, size_t{1}, kCount, size_t{1'300'001}}) {
    const Words words = pattern(count, 3);
    for (const Memory memory : kMemories) EXPECT_TRUE(download(*device, upload(*device, words, memory)) == words);
  }
}

TEST_P(Conformance, AnUnalignedWriteTouchesOnlyItsRange) {
  for (const Memory memory : kMemories) {
    const BufferRange range = upload(*device, left, memory);
    const auto patch = std::as_bytes(std::span(right)).first(7);
    const BufferRange part{.buffer = range.buffer, .offset = 13, .size = patch.size()};
    device->write(part, patch);
    Words expected = left;
    std::ranges::copy(patch, &std::as_writable_bytes(std::span(expected))[part.offset]);
    EXPECT_EQ(download(*device, range), expected);
    std::array<std::byte, 7> back{};
    device->read(part, back);
    EXPECT_TRUE(std::ranges::equal(back, patch));
  }
}

TEST_P(Conformance, OnlyTheCpuMapsDeviceMemory) {
  EXPECT_EQ(blank().mapped() != nullptr, device->target().kind == Target::Kind::kCpu);
}

TEST_P(Conformance, AReplayedListSeesEachNewInputThroughMappedMemory) {
  const BufferRange input = blank(Memory::kUpload);
  const BufferRange output = blank(Memory::kReadback);
  const auto list = device->record({Adder(*device, kCount)(input, upload(*device, right), output)});
  for (uint32_t round = 0; round < 20; ++round) {
    const Words words = pattern(kCount, 10 + round);
    std::memcpy(input.mapped(), words.data(), kBytes);
    const auto fence = submit(*device, list);
    fence->wait();
    EXPECT_TRUE(fence->is_done());
    EXPECT_EQ(std::memcmp(output.mapped(), sum_of(words, right).data(), kBytes), 0);
  }
}

TEST_P(Conformance, AKernelThatWritesPartOfMappedMemoryLeavesWhatTheHostWrote) {
  const BufferRange out = blank(Memory::kReadback);
  const auto list = device->record({Adder(*device, kCount / 2)(upload(*device, left), upload(*device, right), out)});
  for (uint32_t round = 0; round < 3; ++round) {
    Words expected = pattern(kCount, 10 + round);
    std::memcpy(out.mapped(), expected.data(), kBytes);
    submit(*device, list)->wait();
    std::copy_n(sum_of(left, right).begin(), kCount / 2, expected.begin());
    EXPECT_EQ(std::memcmp(out.mapped(), expected.data(), kBytes), 0);
  }
}

TEST_P(Conformance, TheHostAndUnfinishedWorkFillOneMappedBufferBetweenThem) {
  const BufferRange all = whole(device->allocate(3 * kBytes, Memory::kUpload));
  const auto slot = [&](uint64_t index) { return BufferRange{all.buffer, index * kBytes, kBytes}; };
  const BufferRange out = whole(device->allocate(all.size, Memory::kReadback));
  const BufferRange large = whole(device->allocate(32 << 20, Memory::kDevice));
  const Copy delay{large, whole(device->allocate(large.size, Memory::kDevice))};
  for (uint32_t round = 0; round < 3; ++round) {
    const Words expected = pattern(3 * kCount, 10 + round);
    const Words middle(expected.begin() + kCount, expected.end() - kCount);
    submit(*device, device->record({delay, Barrier{}, Copy{upload(*device, middle), slot(1)}}));
    for (const size_t index : {0, 2}) std::memcpy(slot(index).mapped(), &expected[index * kCount], kBytes);
    run(*device, {Copy{all, out}});
    EXPECT_EQ(std::memcmp(out.mapped(), expected.data(), all.size), 0);
  }
}

TEST_P(Conformance, BindingsAreRangesOfABuffer) {
  Words arena = left;
  arena.insert(arena.end(), right.begin(), right.end());
  arena.resize(4 * kCount, 7);
  const BufferRange all = upload(*device, arena);
  const auto slot = [&](uint64_t index) { return BufferRange{all.buffer, index * kBytes, kBytes}; };
  run(*device, {Adder(*device, kCount)(slot(0), slot(1), slot(2))});
  std::ranges::copy(sum_of(left, right), &arena[2 * kCount]);
  EXPECT_EQ(download(*device, all), arena);
}

BufferRange in_slot(uint32_t slot, uint64_t offset = 0, uint64_t size = kBytes) {
  return {.offset = offset, .size = size, .slot = slot};
}

TEST_P(Conformance, OneListServesManyTablesWithoutWaits) {
  const auto list = device->record({Adder(*device, kCount)(in_slot(0), upload(*device, right), in_slot(1, kBytes)),
                                    Barrier{}, Copy{in_slot(1, kBytes), in_slot(2)}});
  const BufferRange arena{device->allocate(3 * kBytes, Memory::kDevice), kBytes, 2 * kBytes};
  std::vector<std::array<BufferRange, 3>> tables;
  for (uint32_t round = 0; round < 20; ++round) {  // more than a driver keeps ready
    tables.push_back(
        {upload(*device, pattern(kCount, round), kMemories[round % 3]), arena, blank(kMemories[round / 2 % 3])});
  }
  for (const auto& table : tables) device->submit({&list, 1}, table);
  for (uint32_t round = 0; round < tables.size(); ++round)
    EXPECT_EQ(download(*device, tables[round][2]), sum_of(pattern(kCount, round), right)) << round;
}

TEST_P(Conformance, AListKeepsNoTableAliveButItsSubmitDoes) {
  const auto list = device->record({Adder(*device, kCount)(in_slot(0), in_slot(0), in_slot(1))});
  const BufferRange out = blank();
  for (uint32_t round = 0; round < 10; ++round) {  // each input may come to lie where the last one did
    const Words words = pattern(kCount, round);
    device->submit({&list, 1}, std::array{upload(*device, words), out});
    if (round % 4 == 3) device->trim();
    EXPECT_EQ(download(*device, out), sum_of(words, words));
    EXPECT_EQ(device->memory_stats().live_buffers, 1U);
  }
}

TEST_P(Conformance, ALongListFollowsEachSlotThatChanges) {
  constexpr uint32_t kSlots = 4;
  constexpr uint32_t kAddsPerSlot = 20;
  const Adder add(*device, kCount);
  const BufferRange step = upload(*device, right);
  const std::array sums = {blank(), blank()};
  std::vector<Command> commands = {Copy{step, sums[0]}};
  for (uint32_t turn = 0; turn < kSlots * kAddsPerSlot; ++turn) {
    const BufferRange term = turn % kAddsPerSlot == 0 ? in_slot(turn / kAddsPerSlot) : step;
    commands.insert(commands.end(), {Barrier{}, add(sums[turn % 2], term, sums[(turn + 1) % 2])});
  }
  const auto list = device->record(std::move(commands));
  std::vector<Words> terms(kSlots, left);
  std::vector<BufferRange> table(kSlots, upload(*device, left));
  for (uint32_t round = 0; const uint32_t slot : {0, 0, 0, 3, 3, 1, 2, 2, 0}) {
    table[slot] = upload(*device, terms[slot] = pattern(kCount, ++round));
    device->submit({&list, 1}, table);
    Words expected = right;
    for (uint32_t turn = 0; turn < kSlots * kAddsPerSlot; ++turn)
      expected = sum_of(expected, turn % kAddsPerSlot == 0 ? terms[turn / kAddsPerSlot] : right);
    EXPECT_EQ(download(*device, sums[0]), expected) << round;
  }
}

TEST_P(Conformance, RangesAreCutAtTheEndOfTheirEntry) {
  const auto list =
      device->record({Adder(*device, kCount)(in_slot(0, 0, 4 * kBytes), in_slot(1, 8 * kBytes), in_slot(2)), Barrier{},
                      Copy{in_slot(3), in_slot(2)}});
  const BufferRange out = blank();
  device->submit({&list, 1}, std::array{upload(*device, left), upload(*device, right), out, BufferRange{}});
  EXPECT_EQ(download(*device, out), sum_of(left, right));
  if (device->target().has_host_memory) return;  // where a dispatch checks nothing
  EXPECT_THROW(device->submit({&list, 1}, std::array{out, out}), Error);
  EXPECT_THROW(device->submit({&list, 1}, std::array{out, BufferRange{}, out, BufferRange{}}), Error);
  device->submit({&list, 1}, std::array{upload(*device, left), upload(*device, left), out, BufferRange{}});
  EXPECT_EQ(download(*device, out), sum_of(left, left));
}

TEST_P(Conformance, ThreadsSubmitOneListWithTablesOfTheirOwn) {
  const auto list = device->record({Adder(*device, kCount)(in_slot(0), upload(*device, right), in_slot(1))});
  on_threads(8, [&](uint32_t thread) {
    const std::array table = {blank(Memory::kUpload), blank(Memory::kReadback)};
    for (uint32_t round = 0; round < 8; ++round) {
      const Words words = pattern(kCount, 100 * thread + round);
      std::memcpy(table[0].mapped(), words.data(), kBytes);
      device->submit({&list, 1}, table)->wait();
      EXPECT_EQ(std::memcmp(table[1].mapped(), sum_of(words, right).data(), kBytes), 0);
      if (round == thread) device->trim();
    }
  });
}

TEST_P(Conformance, BarriersOrderDispatchesAndCopiesInEveryPairing) {
  const Adder add(*device, kCount);
  const BufferRange a = upload(*device, left);
  const BufferRange b = upload(*device, right);
  const BufferRange c = blank();
  const BufferRange d = blank();
  const BufferRange e = blank();
  const BufferRange out = blank(Memory::kReadback);
  run(*device, {Barrier{}, Copy{a, c}, Barrier{}, Copy{c, d}, Barrier{}, Barrier{}, add(d, b, c), Barrier{},
                add(c, b, d), Copy{c, e}, Barrier{}, add(d, e, a), Barrier{}, Copy{a, out}, Barrier{}});
  const Words once = sum_of(left, right);
  EXPECT_EQ(download(*device, out), sum_of(sum_of(once, right), once));
}

TEST_P(Conformance, ListsSubmitsAndTransfersRunInOrderWithoutWaits) {
  const Adder add(*device, kCount);
  const BufferRange step = upload(*device, right, Memory::kUpload);
  const BufferRange a = upload(*device, left);
  const BufferRange b = blank();
  const BufferRange c = blank(Memory::kReadback);
  Words expected = left;
  for (int round = 0; round < 4; ++round) {
    device->submit(std::array{device->record({add(a, step, b)}), device->record({Copy{b, c}})});
    submit(*device, device->record({add(c, step, a)}));
    expected = sum_of(sum_of(expected, right), right);
  }
  device->write(step, std::as_bytes(std::span(left)));
  EXPECT_EQ(sum_of(download(*device, c), right), expected);
  EXPECT_EQ(download(*device, a), expected);
}

TEST_P(Conformance, EmptyWorkFinishes) {
  const BufferRange nothing = whole(device->allocate(0, Memory::kDevice));
  run(*device, {});
  run(*device, {Barrier{}, Copy{nothing, nothing}, Barrier{}});
  const auto fence = device->submit({});
  while (!fence->is_done()) std::this_thread::yield();
  EXPECT_TRUE(device->time_dispatches({}).empty());
}

TEST_P(Conformance, SubmittedWorkKeepsWhatItUses) {
  const Adder add(*device, kCount);
  const BufferRange out = blank();
  run(*device, {add(upload(*device, left), upload(*device, left), out)});
  submit(*device, device->record({add(upload(*device, left), upload(*device, right), out)}));
  device->trim();
  EXPECT_EQ(download(*device, out), sum_of(left, right));
  EXPECT_EQ(device->memory_stats().live_buffers, 1U);
}

TEST_P(Conformance, ObjectsMayBeReleasedInAnyOrderWithWorkInFlight) {
  device.reset();
  std::array<size_t, 4> order = {0, 1, 2, 3};
  do {
    std::array<std::shared_ptr<void>, 4> objects;
    {
      const auto own = open_device(uri);
      const BufferRange from = whole(own->allocate(1 << 20, Memory::kDevice));
      const auto list = own->record({Copy{from, whole(own->allocate(from.size, Memory::kDevice))}});
      objects = {own, from.buffer, list, submit(*own, list)};
    }
    const std::weak_ptr<void> buffer = objects[1];
    for (const size_t index : order) objects[index].reset();
    EXPECT_TRUE(buffer.expired());
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(Conformance, StatisticsFollowBuffersAndTrimGivesAllBack) {
  {
    const BufferRange first = upload(*device, left);
    {
      const BufferRange second = blank(Memory::kUpload);
    }
    const MemoryStats stats = device->memory_stats();
    EXPECT_EQ(stats.live_buffers, 1U);
    EXPECT_EQ(stats.live_bytes, kBytes);
    EXPECT_EQ(stats.peak_bytes, 2 * kBytes);
    EXPECT_GE(stats.reserved_bytes, kBytes);
    device->trim();
    EXPECT_EQ(download(*device, first), left);
  }
  device->trim();
  EXPECT_EQ(device->memory_stats().live_bytes, 0U);
  EXPECT_EQ(device->memory_stats().reserved_bytes, 0U);
}

TEST_P(Conformance, TheDeviceWorksOnAfterRunningOutOfMemory) {
  for (const uint64_t size : {uint64_t{1} << 50, UINT64_MAX}) {
    EXPECT_EQ(reason_of([&] { device->allocate(size, Memory::kDevice); }), DeviceError::Reason::kOutOfMemory);
  }
  EXPECT_FALSE(device->is_lost());
  EXPECT_EQ(download(*device, upload(*device, left)), left);
}

TEST_P(Conformance, CodeThatTheDeviceCannotRunIsUnsupported) {
  EXPECT_THROW(device->build({.name = "noise", .code = SpirvKernel{.words = left, .bindings = 1}}), UnsupportedError);
}

TEST_P(Conformance, TimingRunsTheCommandsAndGivesOneTimeForEachDispatch) {
  const Adder add(*device, kCount);
  const BufferRange a = upload(*device, left);
  const BufferRange b = upload(*device, right);
  const BufferRange c = blank();
  const BufferRange d = blank();
  const std::vector<double> seconds = device->time_dispatches({add(a, b, c), Copy{c, d}, Barrier{}, add(d, b, a)});
  ASSERT_EQ(seconds.size(), 2U);
  for (const double taken : seconds) EXPECT_TRUE(taken > 0 && taken < 60) << taken;
  EXPECT_EQ(download(*device, a), sum_of(sum_of(left, right), right));
}

TEST_P(Conformance, ManyThreadsBuildTransferAndRunAtOnce) {
  // More threads than there are staging lanes.
  on_threads(12, [&](uint32_t thread) {
    const Adder add(*device, kCount);
    for (uint32_t round = 0; round < 8; ++round) {
      const Words words = pattern(kCount, 100 * thread + round);
      const BufferRange out = blank();
      run(*device, {add(upload(*device, words), upload(*device, right), out)});
      EXPECT_EQ(download(*device, out), sum_of(words, right));
      if (round == thread) device->trim();
    }
  });
}

TEST_P(Conformance, ManyThreadsWaitOnOneFence) {
  const BufferRange out = blank(Memory::kReadback);
  const auto fence = submit(*device, device->record({Copy{upload(*device, left), out}}));
  on_threads(4, [&](uint32_t /*thread*/) {
    fence->wait();
    EXPECT_EQ(std::memcmp(out.mapped(), left.data(), kBytes), 0);
    run(*device, {});
  });
}

std::vector<std::string> device_uris() {
  return split_uris("cpu, vulkan, vulkan://?fast_upload=0, swiftshader, opencl," +
                    os::environment_variable("PUMICE_TEST_DEVICES"));
}

INSTANTIATE_TEST_SUITE_P(Drivers, Conformance, ::testing::ValuesIn(device_uris()), [](const auto& parameter) {
  return parameter.param.substr(0, parameter.param.find(':')) + std::to_string(parameter.index);
});

}  // namespace
}  // namespace pumice::hal::testing
