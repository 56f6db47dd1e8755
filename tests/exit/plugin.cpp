// A plug-in that uses Pumice, and still holds its objects, with work in flight, when it is unloaded.
#include "session.hpp"

extern "C" PUMICE_API void use_pumice(const char* model_path, const char* uri) {
  static std::optional<Session> session;
  session.emplace(model_path, uri).start();
}
