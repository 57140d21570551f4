// The one part of the machine that is compiled for each architecture.
#include "tests/emulator/machine/machine.h"

const bool emulator::kHopper = EMULATED_ARCH >= 90;
