// The compiler's own type for f16, for conversions.
#pragma once

namespace pumice {

#ifdef __aarch64__
using Half = __fp16;  // g++ 12 has no _Float16 there
#else
using Half = _Float16;
#endif

}  // namespace pumice
