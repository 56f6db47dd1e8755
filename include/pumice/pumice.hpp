// Everything in Pumice's C++ interface.
#pragma once

#include "pumice/array.hpp"
#include "pumice/device.hpp"
#include "pumice/dtype.hpp"
#include "pumice/errors.hpp"
#include "pumice/generate.hpp"
#include "pumice/log.hpp"
#include "pumice/model.hpp"
#include "pumice/profile.hpp"
#include "pumice/tuning.hpp"
