// Marks what the shared library exports.
#pragma once

#ifndef _WIN32
#define PUMICE_API __attribute__((visibility("default")))
#elif defined(PUMICE_BUILDING_LIBRARY)
#define PUMICE_API __declspec(dllexport)
#else
#define PUMICE_API  // only data would need dllimport, and none is exported
#endif
