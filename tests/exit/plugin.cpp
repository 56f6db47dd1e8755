// A plug-in that uses Pumice, and still holds its objects, with work in flight, when it is unloaded.
#include "session.hpp"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED PUMICE_API
#endif

extern "C" EXPORTED void use_pumice(const char* model_path, const char* uri) {
  static std::optional<Session> session;
  session.emplace(model_path, uri).start();
}
