# make              train_gpt and test_gpt, with CUDA if nvcc is found
# make minimal      FSDP in one file, for the CPU
# make install      into PREFIX/bin
# make dist         a source archive
# The .mk files under dev/ have the targets for tests, linters and benchmarks. docs/building.md lists the variables.

BUILD ?= build
BIN ?= .
PREFIX ?= /usr/local
CXXFLAGS ?= -O3
VERSION := $(shell sed -n 's/.*train_gpt_version = "\(.*\)";/\1/p' src/setup/flags.h)

ifeq ($(filter -j%,$(MAKEFLAGS))$(filter clean,$(MAKECMDGOALS)),)
MAKEFLAGS += -j$(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
endif
.SUFFIXES:
.DELETE_ON_ERROR:
.SECONDEXPANSION:
.PHONY: all install dist clean FORCE

all: $(BIN)/train_gpt $(BIN)/test_gpt
	@echo "Ready. To train:  $(LAUNCH) -np $(or $(GPUS),8) $(BIN)/train_gpt"
GPUS = $(if $(FOUND_NVCC),$(filter-out 0,$(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')))

# ---- What is on this machine. It is looked for again, and all is rebuilt, when one of these changes. ----

SEARCH := CXX MPICXX MPIRUN NVCC CUDA_HOME CPU_ARCH CUDA_ARCH NO_CUDA NO_NCCL NO_CUDNN
assignments = $(foreach name,$(1),$(name)='$(subst ',,$($(name)))')

$(BUILD)/inputs: FORCE
	@mkdir -p $(@D)
	@now=$$(echo $(call assignments,$(SEARCH) CXXFLAGS LDFLAGS CONDA_PREFIX); $(call assignments,$(SEARCH)) scripts/configure/survey.sh $(BUILD)); \
	  [ "$$now" = "$$(cat $@ 2>/dev/null)" ] || printf '%s\n' "$$now" > $@

$(BUILD)/config.mk: $(BUILD)/inputs $(wildcard scripts/configure/*.sh)
	@$(call assignments,$(SEARCH) CXXFLAGS) scripts/configure/main.sh $(BUILD)

ifneq ($(filter-out clean dist,$(or $(MAKECMDGOALS),all)),)
include $(BUILD)/config.mk
endif

# ---- Sources ----

# Most of a compiler's time goes to the libraries' headers and templates. So sources are compiled in groups, each as if
# it were one file, and two files in a group cannot have the same private name. A group is a list that is named here,
# a folder's .cpp files, or a single file.
files_of = $(or $(FILES.$(1)),$(call cpp_in,$(1)),$(1))
cpp_in = $(filter-out $(APART),$(sort $(wildcard $(addsuffix /*.cpp,$(1)))))
# A folder's date changes when a file joins it or leaves it.
needs_of = $(call files_of,$(1)) $(if $(word 2,$(call files_of,$(1))),$(filter-out ./,$(sort $(dir $(call files_of,$(1))))))
objects = $(patsubst %,$(BUILD)/%.o,$(1))

# These need a library that may be missing, or flags of their own.
NCCL := src/comm/nccl_communicator.cpp
CUDNN := $(wildcard kernels/cuda/cudnn_*.cpp)
CHOICE := src/train/backend.cpp
CPU_CHECK := src/base/instructions.cpp
APART := $(NCCL) $(CUDNN) $(CHOICE) $(CPU_CHECK)

# Each folder on the step's path is a group of its own, so that an edit there rebuilds little.
ENGINE := kernels/cpu src/model src/fsdp src/comm src/train
STORAGE := src/base src/data src/hf src/checkpoint
FILES.src/storage := $(call cpp_in,$(STORAGE))
FILES.src/housekeeping := $(call cpp_in,$(filter-out $(ENGINE) $(STORAGE),$(wildcard src/*)))
CORE := $(call objects,$(ENGINE) src/storage src/housekeeping $(CPU_CHECK))

has = $(filter $(1),$(CUDA_PARTS))
FILES.kernels/cuda/kernels := $(wildcard kernels/cuda/*.cu)
FILES.src/backend := $(if $(call has,cuda),$(call cpp_in,kernels/cuda)) $(if $(call has,cudnn),$(CUDNN)) $(if $(call has,nccl),$(NCCL)) $(CHOICE)
GPU_KERNELS := $(if $(call has,cuda),$(call objects,kernels/cuda/kernels))
BACKEND := $(call objects,src/backend) $(GPU_KERNELS)

# The compiler must do each operation as it is written: no reordering, and no fused multiply-add that the code did not
# ask for. These flags come after the user's, and so override them. The last two change no value.
ARITHMETIC = $(CPU_FLAGS) -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
# -fopenmp-simd only marks loops for vector code, and needs no OpenMP library.
WARNINGS := -Wall -Wextra -Wshadow $(if $(WERROR),-Werror)
COMMON = -std=c++20 -I. -I$(BUILD) -pthread $(LIB_FLAGS) $(MPI_FLAGS) -fopenmp-simd
SOURCES = $(call files_of,$*)
AS_ONE_FILE = $(addprefix -include ,$(filter-out $(lastword $(SOURCES)),$(SOURCES))) $(lastword $(SOURCES))
COMPILE = $(CXX) $(COMMON) $(WARNINGS) $(CXXFLAGS) $(ARITHMETIC) $(EXTRA) -MMD -MP -x c++ -c $(AS_ONE_FILE) -o $@
# Many objects have a copy of the same inline function, and the linker takes the first. So the optimised ones go first.
UNOPTIMISED := $(call objects,train_gpt.cu src/housekeeping dev/tests/%)
OBJECTS = $(filter-out $(UNOPTIMISED),$(filter %.o,$^)) $(filter $(UNOPTIMISED),$^)
LINK = $(CXX) -pthread $(CXXFLAGS) $(LDFLAGS) $(ARITHMETIC) $(OBJECTS) -o $@ $(LIBS) $(MPI_LIBS)

# $(call step,WHAT) starts a recipe: it prints one short line, or with V=1 the whole command.
step = @mkdir -p $(@D); $(if $(V),set -x;,printf '  %-9s %s\n' $(1) $(if $(filter link,$(1)),$@,$(or $*,$<));)

# The two main files hold no kernel, so the host compiler takes them, with or without CUDA.
$(BUILD)/%.o: $$(call needs_of,$$*) $(BUILD)/config.mk
	$(call step,compile) $(COMPILE)

# -lineinfo changes no instruction. It lets compute-sanitizer and the profilers name a line of the source.
NVCC_COMPILE = $(FOUND_NVCC) -std=c++20 -I. -O3 -ccbin $(firstword $(CXX)) $(AS_ONE_FILE) -o $@
ifndef KERNELS_FROM
$(call objects,kernels/cuda/kernels): $(BUILD)/%.o: $$(call needs_of,$$*) $(BUILD)/config.mk
	$(call step,nvcc) $(NVCC_COMPILE) -lineinfo $(GPU_CODE) $(NVCCFLAGS) $(if $(WERROR),-Werror all-warnings) -MMD -MP -c
endif

$(BACKEND): EXTRA = $(CUDA_FLAGS)
# These run once, and optimising their libraries' templates would be most of the build's time.
$(call objects,train_gpt.cu src/housekeeping): EXTRA = -O0
$(call objects,test_gpt.cu src/storage): EXTRA = -O1
# GCC 12 warns falsely about xxHash's AVX-512 code.
$(call objects,minimal.cpp): EXTRA = -O1 -DXXH_INLINE_ALL -DXXH_VECTOR=XXH_SCALAR
# This one must run on any processor.
$(call objects,$(CPU_CHECK)): EXTRA = -O0

$(call objects,src/storage): $(BUILD)/sample_text.inc
$(BUILD)/sample_text.inc: data/sample.txt
	$(call step,embed) od -An -v -tu1 $< | sed 's/[0-9][0-9]*/&,/g' > $@

$(BIN)/train_gpt $(BIN)/test_gpt: $(BIN)/%: $(BUILD)/%.cu.o $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS)

$(BIN)/minimal: $(call objects,minimal.cpp kernels/cpu)
	$(call step,link) $(LINK)

install: $(BIN)/train_gpt $(BIN)/test_gpt
	install -d '$(DESTDIR)$(PREFIX)/bin'
	install -m 755 $^ '$(DESTDIR)$(PREFIX)/bin'

DIST := .ci .clang-format .clang-tidy .gitattributes .gitignore Makefile LICENSE README.md CHANGELOG.md CONTRIBUTING.md environment.yml \
        pyproject.toml requirements.txt train_gpt.cu test_gpt.cu minimal.cpp data/sample.txt data/chat_example.jsonl data/prepare.py \
        dev docs kernels python scripts src
ARCHIVE ?= train_gpt-$(VERSION).tar.gz
dist:
	rm -rf $(BUILD)/dist && mkdir -p $(BUILD)/dist/train_gpt-$(VERSION)
	tar -cf $(BUILD)/dist/files.tar --exclude __pycache__ $(DIST)
	tar -xf $(BUILD)/dist/files.tar -C $(BUILD)/dist/train_gpt-$(VERSION)
	tar -czf '$(ARCHIVE)' -C $(BUILD)/dist train_gpt-$(VERSION)

clean:
	rm -rf $(BUILD) $(BIN)/train_gpt $(BIN)/test_gpt $(BIN)/minimal

-include dev/tests/tests.mk dev/tests/bits/bits.mk dev/bench/bench.mk dev/gpu/bundle.mk dev/lint/lint.mk dev/tutorial/tutorial.mk
# The compiler's lists of what an object needs may name a source that has since been removed.
%.cpp: ;
%.cu: ;
-include $(shell find $(BUILD) -name '*.d' -not -path '*/venv/*' -not -path '$(BUILD)/variants/*' 2>/dev/null)
