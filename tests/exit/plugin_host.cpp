// Loads and unloads a plug-in twice, and does not link Pumice itself: `exit_plugin_host PLUGIN MODEL URI`.
// It then loads it once more, so that the plug-in's objects are destroyed as the process ends.
#include <cstdio>
#include <initializer_list>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

#ifdef _WIN32
HMODULE load(const char* file) { return LoadLibraryA(file); }
void* function_of(HMODULE plugin, const char* name) { return reinterpret_cast<void*>(GetProcAddress(plugin, name)); }
void unload(HMODULE plugin) { FreeLibrary(plugin); }
bool is_loaded(const char* file) { return GetModuleHandleA(file) != nullptr; }
#else
void* load(const char* file) { return dlopen(file, RTLD_NOW); }
void* function_of(void* plugin, const char* name) { return dlsym(plugin, name); }
void unload(void* plugin) { dlclose(plugin); }
bool is_loaded(const char* file) { return dlopen(file, RTLD_NOW | RTLD_NOLOAD) != nullptr; }
#endif

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return 2;
  for (const bool is_unloaded : {true, true, false}) {
    const auto plugin = load(arguments[1]);
    if (plugin == nullptr) {
      std::puts("the plug-in does not load");
      return 1;
    }
    reinterpret_cast<void (*)(const char*, const char*)>(function_of(plugin, "use_pumice"))(arguments[2], arguments[3]);
    if (!is_unloaded) break;
    unload(plugin);
    if (is_loaded(arguments[1])) std::puts("the plug-in stayed loaded");
  }
  std::puts("done");
  return 7;
}
