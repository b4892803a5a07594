# make              train_gpt and test_gpt, with CUDA if nvcc is found
# make install      into PREFIX/bin
# make dist         a source archive
# dev/dev.mk has the targets for tests, linters and benchmarks. docs/building.md lists the variables.

BUILD ?= build
BIN ?= .
PREFIX ?= /usr/local
CXXFLAGS ?= -O3
VERSION := $(shell sed -n 's/.*train_gpt_version = "\(.*\)";/\1/p' src/cli/flags.h)

ifeq ($(filter -j%,$(MAKEFLAGS))$(filter clean,$(MAKECMDGOALS)),)
MAKEFLAGS += -j$(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
endif
.SUFFIXES:
.DELETE_ON_ERROR:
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

NCCL_SOURCES := src/comm/nccl_communicator.cpp
CUDNN_SOURCES := $(wildcard kernels/cuda/cudnn_*.cpp)
GPU_SOURCES := $(filter-out $(CUDNN_SOURCES),$(wildcard kernels/cuda/*.cpp kernels/cuda/*.cu))
BACKEND_SOURCE := src/train/backend.cpp
CORE_SOURCES := $(filter-out $(NCCL_SOURCES) $(BACKEND_SOURCE),$(wildcard src/*/*.cpp kernels/cpu/*.cpp))
CUDA_SOURCES := $(if $(filter cuda,$(CUDA_PARTS)),$(GPU_SOURCES)) $(if $(filter nccl,$(CUDA_PARTS)),$(NCCL_SOURCES)) \
                $(if $(filter cudnn,$(CUDA_PARTS)),$(CUDNN_SOURCES))

objects = $(patsubst %,$(BUILD)/%.o,$(1))
CORE := $(call objects,$(CORE_SOURCES))
BACKEND := $(call objects,$(BACKEND_SOURCE) $(CUDA_SOURCES))

# The compiler must do each operation as it is written: no reordering, and no fused multiply-add that the code did not
# ask for. These flags come after the user's, and so override them. The last two change no value.
ARITHMETIC = $(CPU_FLAGS) -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
# -fopenmp-simd only marks loops for vector code, and needs no OpenMP library.
WARNINGS := -Wall -Wextra -Wshadow $(if $(WERROR),-Werror)
COMMON = -std=c++20 -I. -I$(BUILD) -pthread $(LIB_FLAGS) $(MPI_FLAGS) -fopenmp-simd
COMPILE = $(CXX) $(COMMON) $(WARNINGS) $(CXXFLAGS) $(ARITHMETIC) $(EXTRA) -MMD -MP -x c++ -c $< -o $@
LINK = $(CXX) -pthread $(CXXFLAGS) $(LDFLAGS) $(ARITHMETIC) $(filter %.o,$^) -o $@ $(LIBS) $(MPI_LIBS)

# $(call step,WHAT) starts a recipe: it prints one short line, or with V=1 the whole command.
step = @mkdir -p $(@D); $(if $(V),set -x;,printf '  %-9s %s\n' $(1) $(if $(filter link,$(1)),$@,$<);)

# The two main files hold no kernel, so the host compiler takes them, with or without CUDA.
$(BUILD)/%.o: % $(BUILD)/config.mk
	$(call step,compile) $(COMPILE)

# -lineinfo changes no instruction. It lets compute-sanitizer and the profilers name a line of the source.
$(BUILD)/kernels/cuda/%.cu.o: kernels/cuda/%.cu $(BUILD)/config.mk
	$(call step,nvcc) $(FOUND_NVCC) -std=c++20 -I. -O3 -lineinfo -ccbin $(firstword $(CXX)) $(GPU_CODE) $(NVCCFLAGS) \
	  $(if $(WERROR),-Werror all-warnings) -MMD -MP -c $< -o $@

$(BACKEND): EXTRA = $(CUDA_FLAGS)
# These run once, and their libraries' templates are most of the build's time.
$(call objects,train_gpt.cu $(filter src/run/% src/report/% src/start/% src/cli/% src/config/%,$(CORE_SOURCES))): EXTRA = -O0
$(call objects,$(filter src/store/%,$(CORE_SOURCES))): EXTRA = -O1
$(call objects,src/store/hugging_face_config.cpp): EXTRA = -O0
$(call objects,src/data/vocabulary.cpp src/base/json.cpp): EXTRA = -O1
# This one must run on any processor.
$(call objects,src/base/instructions.cpp): EXTRA = -O0

$(call objects,src/data/text.cpp): $(BUILD)/sample_text.inc
$(BUILD)/sample_text.inc: data/sample.txt
	$(call step,embed) od -An -v -tu1 $< | sed 's/[0-9][0-9]*/&,/g' > $@

$(BIN)/train_gpt $(BIN)/test_gpt: $(BIN)/%: $(BUILD)/%.cu.o $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS)

install: $(BIN)/train_gpt $(BIN)/test_gpt
	install -d '$(DESTDIR)$(PREFIX)/bin'
	install -m 755 $^ '$(DESTDIR)$(PREFIX)/bin'

DIST := .ci .clang-format .clang-tidy .gitattributes .gitignore Makefile LICENSE README.md CHANGELOG.md CONTRIBUTING.md environment.yml \
        pyproject.toml requirements.txt train_gpt.cu test_gpt.cu data/sample.txt data/chat_example.jsonl data/prepare.py \
        dev docs kernels python scripts src
ARCHIVE ?= train_gpt-$(VERSION).tar.gz
dist:
	rm -rf $(BUILD)/dist && mkdir -p $(BUILD)/dist/train_gpt-$(VERSION)
	tar -cf $(BUILD)/dist/files.tar --exclude __pycache__ $(DIST)
	tar -xf $(BUILD)/dist/files.tar -C $(BUILD)/dist/train_gpt-$(VERSION)
	tar -czf '$(ARCHIVE)' -C $(BUILD)/dist train_gpt-$(VERSION)

clean:
	rm -rf $(BUILD) $(BIN)/train_gpt $(BIN)/test_gpt

-include dev/dev.mk dev/bundle.mk dev/tutorial.mk
-include $(shell find $(BUILD) -name '*.d' -not -path '*/venv/*' -not -path '$(BUILD)/variants/*' 2>/dev/null)
