// The calls to the operating system that standard C++ lacks, for Windows.
#include "base/system.hpp"

#include <corecrt_startup.h>
#include <io.h>
#include <malloc.h>
#include <process.h>

#include <array>
#include <bit>
#include <cerrno>

#include "base/files.hpp"
#include "base/windows/win32.hpp"

// It is documented, but no header declares it.
extern "C" __declspec(dllimport) BOOLEAN NTAPI RtlDllShutdownInProgress();

namespace pumice::os {
namespace {

std::string processor_fact(const wchar_t* name) {
  std::array<wchar_t, 256> value = {};
  DWORD bytes = sizeof value;
  RegGetValueW(HKEY_LOCAL_MACHINE, LR"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)", name, RRF_RT_REG_SZ, nullptr,
               value.data(), &bytes);
  std::string text = to_text(value.data());
  return text.erase(text.find_last_not_of(' ') + 1);
}

HMODULE module_of(const void* address, DWORD flags) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, static_cast<const wchar_t*>(address), &module);
  return module;
}

// A program splits its own command line. In that, backslashes are plain unless a quote follows them.
std::wstring quoted(const std::string& word) {
  std::wstring text = L"\"";
  size_t backslashes = 0;
  for (const wchar_t character : to_path(word).wstring()) {
    if (character == L'"') text.append(backslashes + 1, L'\\');
    backslashes = character == L'\\' ? backslashes + 1 : 0;
    text += character;
  }
  return text.append(backslashes, L'\\') + L'"';
}

}  // namespace

ProcessorName processor_name() {
  return {.model = processor_fact(L"ProcessorNameString"), .vendor = processor_fact(L"VendorIdentifier")};
}

std::optional<int> allowed_cores() {
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) || allowed == 0) return std::nullopt;
  return std::popcount(allowed);
}

uint64_t physical_memory_bytes() {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

std::byte* allocate_aligned(size_t alignment, size_t bytes) {
  return static_cast<std::byte*>(_aligned_malloc(bytes, alignment));
}

void free_aligned(std::byte* memory) { _aligned_free(memory); }
void prefer_huge_pages(std::span<std::byte> /*memory*/) {}  // they need a privilege there
void prefer_small_pages(std::span<std::byte> /*memory*/) {}
void trim_heap() { _heapmin(); }

void name_this_thread(const char* /*name*/) {}
bool is_main_thread() { return false; }  // Windows has none: a process outlives any of its threads

void at_fork(void (* /*before*/)(), void (* /*in_parent*/)(), void (* /*in_child*/)()) {}

// In a DLL, atexit would call it only after the other threads were killed. This is the list of the program itself.
void at_exit(void (*handler)(std::optional<int> status)) {
  static const auto kHandler = handler;  // the library has only one
  module_of(reinterpret_cast<const void*>(handler), GET_MODULE_HANDLE_EX_FLAG_PIN);
  _crt_atexit([] { kHandler(std::nullopt); });
}

bool were_other_threads_killed() { return RtlDllShutdownInProgress() != 0; }

std::string environment_variable(const char* name) {
  const std::wstring wide_name = to_path(name);
  return to_text(filled_text(
      [&](wchar_t* buffer, DWORD capacity) { return GetEnvironmentVariableW(wide_name.c_str(), buffer, capacity); }));
}

// _isatty is also true of NUL.
bool is_terminal(std::FILE* stream) {
  DWORD mode = 0;
  return GetConsoleMode(reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream))), &mode) != 0;
}

bool run_program(const std::vector<std::string>& words) {
  std::vector<std::wstring> arguments;
  for (const std::string& word : words) arguments.push_back(quoted(word));
  std::vector<const wchar_t*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = arguments[i].c_str();
  const intptr_t status = _wspawnvp(_P_WAIT, to_path(words.at(0)).c_str(), pointers.data());
  if (status == -1) throw std::system_error(errno, std::generic_category());
  return status == 0;
}

std::filesystem::path file_of(const void* address) {
  const HMODULE module = module_of(address, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
  return filled_text([&](wchar_t* buffer, DWORD capacity) { return GetModuleFileNameW(module, buffer, capacity); });
}

}  // namespace pumice::os
