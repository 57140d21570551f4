# Builds the emulator. __init__.py runs this from the repository's root, with BUILD, ARCH and XLA_INCLUDE. The objects
# of .cc files serve every architecture, and each architecture's folder has the rest:
#
#   machine.so         The emulated GPU. It is apart so that it shares no inline function with checked code.
#   host.so            The planner, the launches, and every .cu file without its tiles.
#   FILE.cu.N.tile.so  Entry N of kTiles, from that file.

HERE := tests/emulator
OUT := $(BUILD)/sm_$(ARCH)
DEVICE_OPTIMISATION ?= -O0

FLAGS := -std=c++20 -pipe -fPIC -fvisibility=hidden -fvisibility-inlines-hidden -ffp-contract=off -fno-strict-aliasing \
  -fno-omit-frame-pointer -MMD -MP -I$(HERE)/include -I. -isystem $(XLA_INCLUDE)
# machine/memory.cc has the functions that the sanitizers call.
DEVICE_FLAGS := $(FLAGS) -DEMULATED_ARCH=$(ARCH) $(DEVICE_OPTIMISATION) -g1 -fno-exceptions -fno-extern-tls-init -Wno-psabi \
  -fsanitize=kernel-address,alignment,bounds,integer-divide-by-zero \
  --param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0
LINK := -shared -Wl,-Bsymbolic,--no-undefined

DEVICE := $(wildcard ffi/cuda/mma/*.cu ffi/cuda/output/*.cu ffi/cuda/simt/*.cu $(HERE)/host/*.cu)
HOST := $(filter-out %/direct.cc %/runtime.cc %/memo.cc, \
  $(wildcard ffi/cuda/host/*.cc ffi/call/*.cc ffi/layout/*.cc ffi/planner/*.cc)) $(wildcard $(HERE)/host/*.cc)
MACHINE := $(filter-out %/arch.cc,$(wildcard $(HERE)/machine/*.cc))
PRELUDE := $(OUT)/prelude/device.h
objects = $(patsubst %.cc,$(BUILD)/%.cc.o,$(patsubst %.cu,$(OUT)/%.cu.o,$(1)))

# The linker keeps the first copy of an inline function, which must be the checked one.
$(OUT)/host.so: $(call objects,$(DEVICE) $(HOST)) | $(OUT)/machine.so
	$(CXX) $(LINK) $^ $| -o $@

$(OUT)/machine.so: $(HERE)/machine/arch.cc $(call objects,$(MACHINE))
	@mkdir -p $(@D)
	$(CXX) $(filter-out -MMD -MP,$(FLAGS)) -DEMULATED_ARCH=$(ARCH) $(LINK) $^ -ldl -o $@

$(call objects,$(MACHINE)): FLAGS += -O2 -g1 -Wall -Wextra

$(BUILD)/%.cc.o: %.cc $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@

$(PRELUDE).gch: $(HERE)/include/device.h $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(DEVICE_FLAGS) -x c++-header $< -o $@

$(OUT)/%.cu.o: %.cu $(PRELUDE).gch
	@mkdir -p $(@D)
	$(CXX) $(DEVICE_FLAGS) -include $(PRELUDE) -x c++ -c $< -o $@

# The file's own object depends on all of its headers, and a tile on that.
.SECONDEXPANSION:
$(OUT)/%.tile.so: $(OUT)/$$(basename $$*).o | $(OUT)/machine.so
	$(CXX) $(filter-out -MMD -MP,$(DEVICE_FLAGS)) -DEMULATED_TILE=$(subst .,,$(suffix $*)) -include $(PRELUDE) \
	  -x c++ -c $(basename $*) -o $@.o
	$(CXX) $(LINK) $@.o $| -o $@

.DELETE_ON_ERROR:
-include $(patsubst %.o,%.d,$(call objects,$(DEVICE) $(HOST) $(MACHINE))) $(PRELUDE).d
