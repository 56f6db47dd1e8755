// The threads that CPU kernels run on.
#include "base/thread_pool.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "base/activity.hpp"
#include "base/fork.hpp"
#include "base/machine.hpp"
#include "base/system.hpp"

namespace pumice {
namespace {

// Long enough to bridge a serial step, or the gap between two calls from Python. Waking a thread takes about 50 us.
constexpr std::chrono::microseconds kSpinTime(500);
// After this many pauses a waiter offers its core, in case the thread that it waits for has none.
constexpr int kPausesPerYield = 256;

/// Polls `condition` for a few microseconds, and says whether it came true.
template <typename Condition>
bool poll(const Condition& condition) {
  for (int pauses = 0; pauses < kPausesPerYield; ++pauses) {
    if (condition()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

void ThreadPool::Job::run_items(int64_t begin, int64_t end, Item& item) const {
  check_cancelled();
  for (item.index = begin; item.index < end; ++item.index) {
    call(context, item);
    item.previous = item.index;
  }
}

/// The threads of one process. Member 0 is whichever caller holds the crew.
class ThreadPool::Crew {
 public:
  explicit Crew(int size) : members_(size) {}
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  /// Ends the workers. The last of its owners to leave deletes the crew.
  void disband() {
    post(started_, State::kStopping);
    for (int member = 1; member < started_; ++member) {
      std::thread& thread = members_[member].thread;
      // Windows runs the destructors of DLLs and of thread_locals under a lock that an ending thread needs too.
      os::kSystem == os::System::kWindows ? thread.detach() : thread.join();
    }
    leave();
  }

  bool is_from_parent_process() const { return fork_depth_ != fork_depth(); }

  /// Runs the job, unless the crew is in use.
  bool try_run(const Job& job) {
    if (held_.exchange(true, std::memory_order_acquire)) return false;
    job_ = job;
    const auto wanted = static_cast<int>(std::clamp<int64_t>(job.count / job.grain, 1, std::ssize(members_)));
    start_workers(wanted);
    taking_part_ = std::min(wanted, started_);
    for (int member = 0; member < taking_part_; ++member) {
      members_[member].next.store(job.count * member / taking_part_, std::memory_order_relaxed);
      members_[member].end = job.count * (member + 1) / taking_part_;
    }
    post(taking_part_, State::kInvited);
    work(0);
    for (int member = 1; member < taking_part_; ++member) dismiss(members_[member]);

    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    if (failure) failed_ = false;
    held_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  enum class State : uint8_t { kIdle, kInvited, kWorking, kStopping };

  struct alignas(kCacheLineBytes) Member {
    std::atomic<State> state = State::kIdle;
    std::atomic<int> is_asleep = 0;  // as wide as a futex
    std::atomic<int64_t> next = 0;   // of its share of the indices
    int64_t end = 0;
    HostMemory workspace;
    size_t workspace_bytes = 0;
    std::thread thread;
  };

  void leave() {
    if (--owners_ == 0) delete this;
  }

  void start_workers(int count) {
    if (started_ >= count || os::were_other_threads_killed()) return;
    try {
      for (; started_ < count; ++started_, ++owners_)
        members_[started_].thread = std::thread(&Crew::serve, this, started_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads only take longer
    }
  }

  /// Tells the workers among the first `count` members, who are idle. Plain stores let their cache misses overlap.
  void post(int count, State state) {
    if (count <= 1) return;
    for (int member = 1; member < count; ++member) members_[member].state.store(state, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // either a sleeper sees its state, or it is seen to sleep
    for (int member = 1; member < count; ++member) {
      std::atomic<int>& is_asleep = members_[member].is_asleep;
      if (is_asleep.load() != 0 && is_asleep.exchange(0) != 0) is_asleep.notify_one();
    }
  }

  /// Waits for a member that is working. One that has not woken up yet is not waited for.
  static void dismiss(Member& member) {
    State state = member.state.load(std::memory_order_acquire);
    if (state == State::kInvited && member.state.compare_exchange_strong(state, State::kIdle)) return;
    while (!poll([&] { return member.state.load(std::memory_order_acquire) != State::kWorking; })) {
    }
  }

  static void await_post(Member& member) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (poll([&] { return member.state.load(std::memory_order_relaxed) != State::kIdle; })) return;
    }
    member.is_asleep = 1;
    if (member.state == State::kIdle) member.is_asleep.wait(1);
    member.is_asleep = 0;
  }

  void serve(int member) {
    os::name_this_thread("pumice-cpu");
    std::atomic<State>& state = members_[member].state;
    for (State seen = State::kIdle; seen != State::kStopping;) {
      await_post(members_[member]);
      seen = State::kInvited;
      if (!state.compare_exchange_strong(seen, State::kWorking)) continue;
      work(member);
      state.store(State::kIdle, std::memory_order_release);
    }
    leave();
  }

  void work(int member) noexcept {
    try {
      Member& self = members_[member];
      if (self.workspace_bytes < job_.workspace_bytes) {
        self.workspace = allocate_host_memory(job_.workspace_bytes);
        self.workspace_bytes = job_.workspace_bytes;
      }
      Item item = {.workspace = self.workspace.get()};
      for (int turn = 0; turn < taking_part_; ++turn) {
        Member& owner = members_[(member + turn) % taking_part_];
        while (owner.next.load(std::memory_order_relaxed) < owner.end && !failed_.load(std::memory_order_relaxed)) {
          const int64_t begin = owner.next.fetch_add(job_.grain, std::memory_order_relaxed);
          job_.run_items(begin, std::min(begin + job_.grain, owner.end), item);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  const unsigned fork_depth_ = fork_depth();
  std::vector<Member> members_;
  std::atomic<bool> held_ = false;
  int started_ = 1;
  std::atomic<int> owners_ = 1;  // the pool, and each worker

  Job job_;
  int taking_part_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

ThreadPool::ThreadPool(int threads) : size_(std::max(threads, 1)), crew_(new Crew(size_)) {}

// A parent's crew is abandoned, here and below: its threads do not exist in this process, so cannot be joined.
ThreadPool::~ThreadPool() {
  if (!crew_.load()->is_from_parent_process()) crew_.load()->disband();
}

ThreadPool::Crew& ThreadPool::crew() {
  Crew* current = crew_.load(std::memory_order_acquire);
  if (!current->is_from_parent_process()) return *current;
  auto fresh = std::make_unique<Crew>(size_);
  return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void ThreadPool::run(const Job& job) {
  if (job.count <= 0 || crew().try_run(job)) return;
  const HostMemory workspace = allocate_host_memory(job.workspace_bytes);
  Item item = {.workspace = workspace.get()};
  for (int64_t begin = 0; begin < job.count; begin += job.grain)
    job.run_items(begin, std::min(begin + job.grain, job.count), item);
}

}  // namespace pumice
