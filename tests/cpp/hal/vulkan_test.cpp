// What is particular to the Vulkan driver: its target and options, its barriers, and failures inside Vulkan.
#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "base/dtype.hpp"
#include "fixture.hpp"
#include "hal/vulkan/quirks.hpp"
#include "spy_loader.hpp"

namespace pumice::hal::testing {
namespace {

using Calls = std::vector<std::string>;
using Reason = DeviceError::Reason;
using Vulkan = ValidatedTest;

constexpr size_t kCount = 256;

/// Uses every part of a device once, and checks the result.
void exercise(Device& device) {
  const Words words = pattern(kCount, 1);
  const BufferRange out = whole(device.allocate(kCount * 4, Memory::kDevice));
  run(device, {Adder(device, kCount)(upload(device, words), upload(device, words, Memory::kUpload), out)});
  EXPECT_EQ(download(device, out), sum_of(words, words));
}

Calls barriers_of(Device& device, std::vector<Command> commands) {
  spy::take_calls();
  const auto list = device.record(std::move(commands));
  Calls calls = spy::take_calls();
  std::erase_if(calls, [](const std::string& call) { return call.starts_with("vk"); });
  return calls;
}

TEST_F(Vulkan, LavapipeOffersTheFastPaths) {
  const auto device = open_device("vulkan");
  const Target& target = device->target();
  EXPECT_EQ(device->info().type, "software");
  EXPECT_EQ(target.kind, Target::Kind::kVulkan);
  EXPECT_GT(target.subgroup_size, 1);
  EXPECT_TRUE(target.fragment && target.fast_upload_memory && target.preserves_nan);
  EXPECT_TRUE(target.storage_8bit && target.storage_16bit && target.int64 && target.float64);
  // The least that Vulkan allows.
  EXPECT_GE(target.max_binding_bytes, 1U << 27);
  EXPECT_GE(target.max_workgroup_threads, 128);
  EXPECT_GE(target.shared_memory_bytes, 16384);
  EXPECT_GE(std::ranges::min(target.max_workgroups), 65535U);
}

TEST_F(Vulkan, SubgroupsAreFullAndOfTheTargetsSizeInTheLargestGroup) {
  const auto device = open_device("vulkan");
  const auto threads = static_cast<uint32_t>(device->target().max_workgroup_threads);
  const auto size = static_cast<uint32_t>(device->target().subgroup_size);
  const BufferRange out = upload(*device, Words(2 * threads));
  run(*device, {Dispatch{device->build({"reverse", reverse_lanes_kernel(static_cast<int>(threads))}), {out}}});
  Words expected(2 * threads, size);
  for (uint32_t thread = 0; thread < threads; ++thread) expected[thread] = thread ^ (size - 1);
  EXPECT_EQ(download(*device, out), expected);
}

TEST_F(Vulkan, TheTargetsFragmentMultiplies) {
  const auto device = open_device("vulkan");
  const auto [m, n, k] = device->target().fragment.value();
  const auto element = [](int index) { return static_cast<float>(index % 7 - 3); };
  const auto matrix = [&](int count) {
    std::vector<uint16_t> halves;
    for (int index = 0; index < count; ++index) halves.push_back(f32_to_f16(element(index)));
    BufferRange range = whole(device->allocate(2 * halves.size(), Memory::kDevice));
    device->write(range, std::as_bytes(std::span(halves)));
    return range;
  };
  const BufferRange out = upload(*device, Words(m * n));
  const auto program = device->build({"multiply", fragment_kernel(device->target())});
  run(*device, {Dispatch{program, {matrix(m * k), matrix(k * n), out}}});
  const Words product = download(*device, out);
  for (int index = 0; index < m * n; ++index) {
    float expected = 0;
    for (int depth = 0; depth < k; ++depth) expected += element(index / n * k + depth) * element(depth * n + index % n);
    EXPECT_EQ(std::bit_cast<float>(product[index]), expected);
  }
}

TEST_F(Vulkan, OptionsEditTheTarget) {
  const auto target_with = [](const std::string& options) { return open_device("vulkan://?" + options)->target(); };
  const Target no_matrices = target_with("cooperative_matrix=0");
  EXPECT_TRUE(!no_matrices.fragment && no_matrices.subgroup_size > 1);
  const Target no_subgroups = target_with("subgroups=0");
  EXPECT_TRUE(!no_subgroups.fragment && no_subgroups.subgroup_size == 1);
  const Target small = target_with("fast_upload=0&fast_readback=0&max_binding_bytes=4096&max_groups=3&cores=132");
  EXPECT_FALSE(small.fast_upload_memory || small.fast_readback_memory);
  EXPECT_EQ(small.max_binding_bytes, 4096U);
  EXPECT_EQ(small.max_workgroups, (Grid{3, 3, 3}));
  EXPECT_EQ(small.cores, 132);
  EXPECT_EQ(target_with("max_binding_bytes=99999999999").max_binding_bytes, no_matrices.max_binding_bytes);
  for (const char* bad : {"subgroup=0", "subgroups=no", "subgroups=2", "cores=0", "cores=-1", "max_groups=1e3"}) {
    EXPECT_THROW(target_with(bad), InputError) << bad;
  }
}

TEST_F(Vulkan, TheMemoryLimitCountsLiveBuffers) {
  const auto device = open_device("vulkan://?max_memory_bytes=1000");
  auto first = device->allocate(600, Memory::kDevice);
  EXPECT_EQ(reason_of([&] { device->allocate(401, Memory::kUpload); }), Reason::kOutOfMemory);
  // Only the work in flight holds the buffer now, so the allocation waits for it.
  submit(*device, device->record({Copy{{first, 0, 100}, {first, 100, 100}}}));
  first.reset();
  EXPECT_EQ(device->allocate(1000, Memory::kDevice)->size(), device->memory_stats().budget_bytes);
}

TEST_F(Vulkan, CommandsThatBreakARuleNeverReachTheDriver) {
  const auto device = open_device("vulkan://?max_binding_bytes=1024&max_groups=4");
  const Adder add(*device, kCount);
  const auto buffer = device->allocate(4096, Memory::kDevice);
  const BufferRange good{buffer, 0, 1024};
  const BufferRange foreign = whole(open_device("vulkan")->allocate(1024, Memory::kDevice));
  const std::vector<Command> cases = {
      add(good, good, {buffer, 0, 0}),
      add(good, good, {buffer, 1024, 2048}),
      add(good, good, {buffer, 1028, 1024}),
      add(good, good, {buffer, 3584, 1024}),
      add(good, good, foreign),
      Adder(*device, 2 * kCount)(good, good, good),
      Copy{good, {buffer, 512, 1024}},
      Copy{good, {buffer, 2048, 512}},
  };
  for (const Command& command : cases) EXPECT_THROW(device->record({command}), Error) << &command - cases.data();
}

TEST_F(Vulkan, ValidationReportsAPlantedMissingBarrierEveryTime) {
  const auto device = open_device("vulkan");
  const Adder add(*device, kCount);
  const auto fresh = [&] { return upload(*device, Words(kCount)); };
  const std::array ranges = {fresh(), fresh(), fresh()};
  for (int round = 0; round < 12; ++round) {  // by default the layer falls silent after ten
    device->record({add(ranges[0], ranges[0], ranges[1]), add(ranges[1], ranges[0], ranges[2])});
    const std::vector<std::string> warnings = take_warnings();
    ASSERT_FALSE(warnings.empty());
    EXPECT_TRUE(warnings[0].starts_with("Vulkan validation: [SYNC-HAZARD-READ-AFTER-WRITE]")) << warnings[0];
  }
}

TEST_F(Vulkan, AListHasItsOwnBarriersAndOneAtItsEnd) {
  const auto device = spy::open_device();
  const Adder add(*device, kCount);
  const auto fresh = [&](Memory memory) { return whole(device->allocate(kCount * 4, memory)); };
  const BufferRange a = fresh(Memory::kDevice);
  const BufferRange b = fresh(Memory::kDevice);
  const BufferRange out = fresh(Memory::kReadback);
  EXPECT_EQ(barriers_of(*device, {Barrier{}}), Calls{});
  EXPECT_EQ(barriers_of(*device, {Barrier{}, add(a, a, b), Barrier{}}), Calls{"compute > compute transfer"});
  EXPECT_EQ(barriers_of(*device, {add(a, a, b), Barrier{}, Barrier{}, add(b, b, out)}),
            (Calls{"compute > compute", "compute > compute transfer host"}));
  EXPECT_EQ(
      barriers_of(*device, {Copy{b, a}, Barrier{}, add(a, a, b), Barrier{}, add(b, b, a), Barrier{}, Copy{a, out}}),
      (Calls{"transfer > compute", "compute > compute", "compute > transfer",
             "compute transfer > compute transfer host"}));
}

TEST_F(Vulkan, AWarmSubmitCreatesNothingEvenWhileOldFencesAreHeld) {
  const auto device = spy::open_device();
  const BufferRange in = upload(*device, pattern(kCount, 1));
  const auto list = device->record({Adder(*device, kCount)(in, in, upload(*device, Words(kCount)))});
  std::vector<std::shared_ptr<Fence>> fences = {submit(*device, list)};
  for (int round = 0; round < 5; ++round) {
    spy::take_calls();
    fences.emplace_back(submit(*device, list))->wait();
    EXPECT_EQ(spy::take_calls(), (Calls{"vkResetFences", "vkQueueSubmit"}));
  }
}

TEST_F(Vulkan, OnlyTheCommandsAroundASlotThatChangedAreRecordedAgain) {
  const auto device = spy::open_device();
  const Adder add(*device, kCount);
  const auto fresh = [&] { return whole(device->allocate(kCount * 4, Memory::kDevice)); };
  const std::array sums = {fresh(), fresh()};
  std::vector<Command> commands = {add({.size = kCount * 4, .slot = 0}, sums[1], sums[0])};
  for (int turn = 0; turn < 50; ++turn)
    commands.insert(commands.end(), {Barrier{}, add(sums[turn % 2], sums[turn % 2], sums[(turn + 1) % 2])});
  const auto list = device->record(std::move(commands));
  const auto calls_for = [&](const BufferRange& input) {
    spy::take_calls();
    device->submit({&list, 1}, {&input, 1})->wait();
    return spy::take_calls();
  };
  const Calls warm = {"vkResetFences", "vkQueueSubmit"};
  for (int round = 0; round < 2; ++round) calls_for(fresh());  // the second finds out which commands stay
  const std::array inputs = {fresh(), fresh()};
  EXPECT_EQ(calls_for(inputs[0]), (Calls{"vkBeginCommandBuffer", "compute > compute transfer", "vkEndCommandBuffer",
                                         "vkResetFences", "vkQueueSubmit"}));
  calls_for(inputs[1]);
  for (int round = 0; round < 4; ++round) EXPECT_EQ(calls_for(inputs[round % 2]), warm);
}

TEST_F(Vulkan, AListOfCopiesReusesTheCommandBufferOfAnEarlierOne) {
  const auto device = spy::open_device();
  const Words words = pattern(kCount, 1);
  run(*device, {Copy{upload(*device, Words(kCount)), upload(*device, Words(kCount))}});
  const Copy copy{upload(*device, words), upload(*device, Words(kCount))};
  spy::take_calls();
  run(*device, {copy});
  EXPECT_EQ(spy::take_calls(), (Calls{"vkBeginCommandBuffer", "transfer > compute transfer", "vkEndCommandBuffer",
                                      "vkResetFences", "vkQueueSubmit"}));
  EXPECT_EQ(download(*device, copy.to), words);
}

TEST_F(Vulkan, TheDeviceIsDestroyedWithItsLastOwner) {
  auto device = spy::open_device();
  exercise(*device);
  auto buffer = device->allocate(4, Memory::kUpload);
  spy::take_calls();
  device.reset();
  EXPECT_EQ(spy::take_calls(), Calls{});
  buffer.reset();
  EXPECT_EQ(spy::take_calls(), Calls{"vkDestroyDevice"});
}

TEST_F(Vulkan, AnyCallMayRunOutOfMemoryAndTheDeviceWorksOn) {
  std::set<std::string> struck;
  for (int skipped = 0; !struck.contains(""); ++skipped) {
    const auto device = spy::open_device();
    spy::plant_failure(skipped, VK_ERROR_OUT_OF_DEVICE_MEMORY);
    const auto reason = reason_of([&] { exercise(*device); });
    SCOPED_TRACE(*struck.insert(spy::remove_failure()).first);
    EXPECT_EQ(reason.value_or(Reason::kOutOfMemory), Reason::kOutOfMemory);
    exercise(*device);
    EXPECT_EQ(device->memory_stats().live_buffers, 0U);
  }
  EXPECT_EQ(struck.size(), 17U);  // each watched call that can fail, and the run in which none did
}

TEST_F(Vulkan, ARejectedKernelIsUnsupportedAndCostsNothingElse) {
  const auto device = spy::open_device();
  spy::plant_failure(3, VK_ERROR_UNKNOWN);
  EXPECT_THROW(Adder(*device, kCount), UnsupportedError);
  EXPECT_EQ(spy::remove_failure(), "vkCreateComputePipelines");
  exercise(*device);
}

TEST_F(Vulkan, ALostDeviceStaysLostFreesItsBuffersAndANewOneOpens) {
  const auto device = spy::open_device();
  {
    const BufferRange range = upload(*device, Words(kCount));
    const auto list = device->record({Copy{range, upload(*device, Words(kCount))}});
    spy::plant_failure(1, VK_ERROR_DEVICE_LOST);
    EXPECT_EQ(reason_of([&] { submit(*device, list); }), Reason::kLost);
    EXPECT_EQ(spy::remove_failure(), "vkQueueSubmit");
    EXPECT_TRUE(device->is_lost());
    EXPECT_EQ(reason_of([&] { submit(*device, list); }), Reason::kLost);
    EXPECT_EQ(reason_of([&] { download(*device, range); }), Reason::kLost);
    EXPECT_EQ(reason_of([&] { device->allocate(4, Memory::kDevice); }), Reason::kLost);
    EXPECT_EQ(reason_of([&] { Adder(*device, kCount); }), Reason::kLost);
  }
  EXPECT_EQ(device->memory_stats().live_buffers, 0U);
  exercise(*spy::open_device());
}

TEST(VulkanQuirks, ApplyOnlyToTheDevicesThatHaveThem) {
  using vulkan::Quirk;
  const vulkan::Identity nvidia{.vendor = 0x10de, .driver = VK_DRIVER_ID_NVIDIA_PROPRIETARY, .smallest_subgroup = 32};
  const std::vector<std::pair<vulkan::Identity, bool>> avoids_matrices = {
      {nvidia, false},
      {{.vendor = 0x1002, .driver = VK_DRIVER_ID_AMD_PROPRIETARY}, true},
      {{.vendor = 0x1002, .driver = VK_DRIVER_ID_AMD_PROPRIETARY, .fast_mixed_sign_dot = true}, false},
      {{.vendor = 0x1002, .driver = VK_DRIVER_ID_MESA_RADV}, false},
      {{.vendor = 0x8086, .smallest_subgroup = 8}, true},
      {{.vendor = 0x8086, .smallest_subgroup = 16}, false},
  };
  for (const auto& [identity, expected] : avoids_matrices) {
    EXPECT_EQ(has_quirk(identity, Quirk::kAvoidCooperativeMatrices), expected) << identity.vendor;
  }
  EXPECT_FALSE(has_quirk(nvidia, Quirk::kSlowNoContraction));
  EXPECT_TRUE(has_quirk({.vendor = 0x106b, .driver = VK_DRIVER_ID_MOLTENVK}, Quirk::kSlowNoContraction));
  EXPECT_FALSE(has_quirk(nvidia, Quirk::kAvoidSubgroups));
  EXPECT_TRUE(has_quirk({.vendor = 0x1002, .driver = VK_DRIVER_ID_MOLTENVK}, Quirk::kAvoidSubgroups));
}

}  // namespace
}  // namespace pumice::hal::testing
