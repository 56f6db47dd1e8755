// The thread pool, and the container limits that size it.
#include "base/thread_pool.hpp"

#include <gtest/gtest.h>
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cstring>
#include <ctime>
#include <fstream>
#include <latch>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/machine.hpp"

namespace pumice {
namespace {

using Item = ThreadPool::Item;

bool visits_each_once(ThreadPool& pool, int64_t count, int64_t grain = 1) {
  std::vector<int> visits(count);
  pool.parallel_for({count, grain}, [&](const Item& item) { ++visits[item.index]; });
  return std::ranges::count(visits, 1) == count;
}

/// Returns only if all of the pool's threads take part.
void meet(ThreadPool& pool) {
  std::latch all(pool.size());
  pool.parallel_for({pool.size()}, [&](const Item&) { all.arrive_and_wait(); });
}

TEST(ThreadPool, VisitsEachIndexOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const int64_t count : {0, 1, 2, 7, 1000}) {
      for (const int64_t grain : {1, 3, 2000}) EXPECT_TRUE(visits_each_once(pool, count, grain));
    }
  }
}

TEST(ThreadPool, AWorkspaceHoldsWhatThePreviousItemLeft) {
  ThreadPool pool(3);
  for (const size_t bytes : {64, 100'000}) {
    pool.parallel_for({.count = 500, .workspace_bytes = bytes}, [&](const Item& item) {
      EXPECT_EQ(reinterpret_cast<uintptr_t>(item.workspace) % kCacheLineBytes, 0U);
      std::byte* last = item.workspace + bytes - sizeof item.index;
      EXPECT_TRUE(item.previous < 0 || std::memcmp(last, &item.previous, sizeof item.previous) == 0);
      std::memcpy(last, &item.index, sizeof item.index);
    });
  }
}

TEST(ThreadPool, CarriesAWorkersExceptionToTheCaller) {
  ThreadPool pool(2);
  std::latch both(2);
  const auto task = [&](const Item& item) {
    both.arrive_and_wait();
    if (item.index == 1) throw std::range_error("planted");
  };
  EXPECT_THROW(pool.parallel_for({2}, task), std::range_error);
  EXPECT_TRUE(visits_each_once(pool, 100));
}

TEST(ThreadPool, ServesSeveralCallersAndItsOwnTasks) {
  ThreadPool pool(3);
  const auto call_often = [&] {
    for (int turn = 0; turn < 200; ++turn) {
      pool.parallel_for({3}, [&](const Item&) { EXPECT_TRUE(visits_each_once(pool, 10)); });
    }
  };
  const std::jthread first(call_often), second(call_often);
  call_often();
}

// On Windows, std::clock also counts the time asleep.
double processor_seconds() {
  timespec time = {};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

TEST(ThreadPool, SleepsWhenIdleAndWakesAgain) {
  using std::chrono_literals::operator""ms;
  ThreadPool pool(3);
  meet(pool);
  const double before = processor_seconds();
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(processor_seconds() - before, 0.05);
  meet(pool);
}

#ifndef _WIN32
// Named so that ThreadSanitizer, which cannot start threads in a forked child, leaves it out.
TEST(ForkedPool, AChildGetsItsOwnWorkers) {
  auto pool = std::make_unique<ThreadPool>(3);
  auto unused = std::make_unique<ThreadPool>(2);
  meet(*pool);
  meet(*unused);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(*pool);
    pool.reset();
    unused.reset();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}
#endif

TEST(ContainerLimits, AreTheTightestOfAGroupAndItsAncestors) {
  struct Case {
    const char* groups;
    std::vector<std::pair<const char*, const char*>> files;
    std::optional<int> cores;
    std::optional<uint64_t> memory_bytes;
  };
  const std::vector<Case> cases = {
      {"0::/\n", {{"cpu.max", "max 100000"}, {"memory.max", "max"}}, {}, {}},
      {"0::/a/b\n",
       {{"a/cpu.max", "250000 100000"}, {"a/b/cpu.max", "800000 100000"}, {"a/b/memory.max", "4096"}},
       3,
       4096},
      {"2:memory:/hidden\n1:cpu,cpuacct:/hidden\n",
       {{"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
        {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
        {"memory/memory.limit_in_bytes", "8192"}},
       1,
       8192},
      {"1:cpu:/\n", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}, {}, {}},
  };
  const auto root =
      std::filesystem::path(testing::TempDir()) / ("pumice-groups-" + std::to_string(std::random_device()()));
  const auto write = [](const std::filesystem::path& path, const char* text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  };
  for (const Case& test : cases) {
    write(root / "proc/self/cgroup", test.groups);
    for (const auto& [name, text] : test.files) write(root / "sys/fs/cgroup" / name, text);
    const ContainerLimits limits = container_limits(root);
    EXPECT_EQ(limits.cores, test.cores) << test.groups;
    EXPECT_EQ(limits.memory_bytes, test.memory_bytes) << test.groups;
    std::filesystem::remove_all(root);
  }
}

}  // namespace
}  // namespace pumice
