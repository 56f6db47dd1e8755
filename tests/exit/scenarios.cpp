// Ways for a C++ program to end: `exit_scenarios SCENARIO MODEL URI`. Each prints "done" and exits with status 7.
#ifdef _WIN32
#include <windows.h>
#else
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <thread>

#include "session.hpp"

namespace {

constexpr int kStatus = 7;  // not 0, to show that the status survives the exit handlers

const char* model_path = nullptr;
const char* uri = nullptr;
std::optional<Session> global_session;

Session open_session() { return {model_path, uri}; }

void expect(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

[[noreturn]] void finish() {
  std::puts("done");
  std::exit(kStatus);
}

void release_orders() {
  std::array order = {0, 1, 2, 3};
  const char* only = std::getenv("EXIT_ORDER");
  int number = 0;
  do {
    if (only != nullptr && std::to_string(number++) != only) continue;
    Session session = open_session();
    session.start();
    for (const int object : order) {
      if (object == 0) session.array.reset();
      if (object == 1) session.model.reset();
      if (object == 2) session.device.reset();
      if (object == 3) session.driver.reset();
    }
  } while (std::ranges::next_permutation(order).found);
}

void statics_and_globals() {
  global_session.emplace(open_session()).start();
  static Session local = open_session();
  local.start();
}

void thread_locals() {
  const auto keep = [] {
    thread_local std::optional<Session> session;
    session.emplace(open_session()).start();
  };
  std::jthread(keep).join();
  keep();
}

void reference_cycles() {
  struct Link {
    Session session = open_session();
    std::shared_ptr<Link> next;
  };
  const auto link = std::make_shared<Link>();
  link->next = link;
  link->session.start();
}

void work_in_flight() {
  Session session = open_session();
  session.start();
  finish();
}

void release_from_atexit() {
  const auto release = [] { global_session.reset(); };
  expect(std::atexit(release) == 0, "atexit failed");
  global_session.emplace(open_session()).start();
}

void compute_from_atexit() {
  global_session.emplace(open_session());
  const auto compute = [] {
    try {
      global_session->compute();
    } catch (const pumice::DeviceError& error) {
      expect(std::string_view(error.what()).ends_with("the process is exiting"), error.what());
    }
  };
  expect(std::atexit(compute) == 0, "atexit failed");
}

/// Returns once `step` has been run, and leaves a thread running it over and over, errors or not.
template <typename Step>
void repeat_on_detached_thread(const Step& step) {
  const auto rounds = std::make_shared<std::atomic<int>>(0);
  std::thread([step, rounds] {
    while (true) {
      try {
        step();
      } catch (const pumice::DeviceError&) {
        if (*rounds == 0) throw;
      }
      ++*rounds;
    }
  }).detach();
  while (*rounds == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void thread_still_running() {
  const auto session = std::make_shared<Session>(open_session());
  repeat_on_detached_thread([session] { session->compute(); });
}

void thread_still_loading() {
  repeat_on_detached_thread([] { open_session(); });
}

void exit_from_another_thread() {
  Session session = open_session();
  session.start();
  std::jthread(finish).join();
}

void uncaught_exception() {
  global_session.emplace(open_session()).start();
  std::set_terminate(finish);  // by default it would abort, and no exit handler would run
  throw std::runtime_error("nobody catches this");
}

#ifdef _WIN32
/// No exit handler runs, as after Ctrl-C, and the DLLs are told only when the other threads are dead.
void exit_process_beside_a_busy_thread() {
  thread_still_running();
  global_session.emplace(open_session()).start();
  std::puts("done");
  std::fflush(stdout);
  ExitProcess(kStatus);
}
#else
/// The child loads and runs a model on the CPU, and then does `more`.
void fork_and_wait(void (*more)()) {
  const pid_t child = fork();
  if (child == 0) {
    Session(model_path, "cpu").compute();
    more();
    std::printf("child ");  // buffered, so it shows only if the child's exit flushes
    std::exit(kStatus + 1);
  }
  int status = 0;
  expect(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == kStatus + 1,
         "the child ended badly");
}

void use_inherited_session() {
  const Session& inherited = *global_session;
  try {
    inherited.compute();
    expect(inherited.device->info().type == "cpu", "the parent's GPU ran in the child");
  } catch (const pumice::DeviceError& error) {
    expect(std::string_view(error.what()).find("forked") != std::string_view::npos, error.what());
  }
}

void forked_child() {
  global_session.emplace(open_session()).start();
  fork_and_wait(use_inherited_session);
  global_session->compute();
}

void fork_beside_a_busy_thread() {
  const pumice::Device device = pumice::get_device(uri);
  repeat_on_detached_thread([device] { pumice::load(model_path, {.device = device}); });
  fork_and_wait([] {});
}
#endif

}  // namespace

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> scenarios = {
      {"release_orders", release_orders},
      {"statics_and_globals", statics_and_globals},
      {"thread_locals", thread_locals},
      {"reference_cycles", reference_cycles},
      {"work_in_flight", work_in_flight},
      {"release_from_atexit", release_from_atexit},
      {"compute_from_atexit", compute_from_atexit},
      {"thread_still_running", thread_still_running},
      {"thread_still_loading", thread_still_loading},
      {"exit_from_another_thread", exit_from_another_thread},
      {"uncaught_exception", uncaught_exception},
#ifdef _WIN32
      {"exit_process_beside_a_busy_thread", exit_process_beside_a_busy_thread},
#else
      {"forked_child", forked_child},
      {"fork_beside_a_busy_thread", fork_beside_a_busy_thread},
#endif
  };
  if (count != 4) return 2;
  model_path = arguments[2];
  uri = arguments[3];
  scenarios.at(arguments[1])();
  std::puts("done");
  return kStatus;
}
