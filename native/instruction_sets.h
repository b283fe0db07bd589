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

using Run = void(std::string_view routine, const Call& call, const Threads& threads);

namespace portable {
Run run;
}
namespace avx2 {
Run run;
}
namespace avx512 {
Run run;
}

}  // namespace axonal
