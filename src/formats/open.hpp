// Opening a model in whichever format it has.
#pragma once

#include "formats/storage.hpp"
#include "graph/bundle.hpp"

namespace pumice::formats {

Bundle open_model(const Storage& storage);

}  // namespace pumice::formats
