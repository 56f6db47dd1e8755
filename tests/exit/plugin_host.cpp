// Loads and unloads a plug-in twice, and does not link Pumice itself: `exit_plugin_host PLUGIN MODEL URI`.
#include <dlfcn.h>

#include <cstdio>

int main(int count, char** arguments) {
  if (count != 4) return 2;
  for (int round = 0; round < 2; ++round) {
    void* plugin = dlopen(arguments[1], RTLD_NOW);
    if (plugin == nullptr) {
      std::puts(dlerror());
      return 1;
    }
    reinterpret_cast<void (*)(const char*, const char*)>(dlsym(plugin, "use_pumice"))(arguments[2], arguments[3]);
    dlclose(plugin);
    if (dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD) != nullptr) std::puts("the plug-in stayed loaded");
  }
  std::puts("done");
  return 7;
}
