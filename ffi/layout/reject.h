// How host code refuses a call.
#pragma once

#include <sstream>
#include <stdexcept>

namespace splitk {

// Throws std::invalid_argument with the parts written end to end.
template <class... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace splitk
