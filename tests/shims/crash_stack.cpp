// Makes a process print its native stack when it crashes. Unlike Python's faulthandler, this lasts through exit().
#include <execinfo.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

namespace {

int output = STDERR_FILENO;

void print_stack(int number) {
  for (const char* text : {"Native stack at SIG", sigabbrev_np(number), ":\n"}) {
    if (write(output, text, std::strlen(text)) < 0) break;
  }
  std::array<void*, 64> frames = {};
  backtrace_symbols_fd(frames.data(), backtrace(frames.data(), frames.size()), output);
  static_cast<void>(std::raise(number));
}

[[gnu::constructor]] void install() {
  output = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);  // pytest redirects the original
  void* frame = nullptr;
  backtrace(&frame, 1);  // the first call loads a library, which a signal handler must not do
  struct sigaction action = {};
  action.sa_handler = print_stack;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_ONSTACK);
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) sigaction(number, &action, nullptr);
}

}  // namespace
