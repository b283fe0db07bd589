// The routines are compiled once for each instruction set, by a file that names it.
//
// Such a file includes this header first. So all that the sets share, the standard library too, is
// compiled for the plainest processor, whichever copy of it the linker keeps.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <optional>
#include <utility>

#include "call.h"
#include "memory.h"
#include "threads.h"

namespace axonal {

using Dispatch = void(std::string_view routine, const Call& call, const Threads& threads);

namespace portable {
Dispatch dispatch;
}
namespace avx2 {
Dispatch dispatch;
}
namespace avx512 {
Dispatch dispatch;
}

}  // namespace axonal
