# make test           everything that needs no GPU, Python library or network
# make test-quick     a minute of that, for use between edits
# make test-emulated  the part of that which runs the CUDA backend on dev/emulator
# make test-cudnn     the part of that which has the real cuDNN build our graphs
# make test-frontend FRONTEND=FOLDER   our cuDNN kernels against those of NVIDIA's frontend
# make test-torch     the PyTorch twin and the Python tools
# make test-bits      the same hashes from other compilers and processors: see dev/tests/bits/bits.mk
# make fuzz           libFuzzer on the readers of files
# dev/tests/run.sh says how each test program is started.

.PHONY: test test-quick test-cpu test-emulated test-cudnn test-frontend test-torch fuzz cpu-tests emulated-tests gpu-tests

T := $(BUILD)/tests
GTEST := -lgtest
OP_TESTS := $(call objects,dev/tests/unit/ops)
CUDA_OP_TESTS := $(OP_TESTS) $(call objects,dev/tests/unit/cuda/ops_test.cpp)
ENGINE_TESTS := $(call objects,dev/tests/engine)
APART += dev/tests/engine/gpu_shapes_test.cpp dev/tests/process/faults.cpp

# Test code is mostly GoogleTest's templates, and only the float64 reference in it needs to be fast.
$(BUILD)/dev/tests/%.o: EXTRA = -O0
$(OP_TESTS): EXTRA = -O1

# $(call variant,NAME,GROUPS): the objects of sources that are compiled again with other flags.
variant = $(patsubst %,$(BUILD)/$(1)/%.o,$(2))
define variant_rule
$(BUILD)/$(1)/%.o: $$$$(call needs_of,$$$$*) $(BUILD)/config.mk
	$$(call step,$(1)) $$(COMPILE) $(2)
endef

# ---- On the CPU. These leave CUDA out, which saves each process a sixth of a second. ----

$(eval $(call variant_rule,cpu-only,-O0))
CPU_ONLY := $(CORE) $(call variant,cpu-only,$(CHOICE))

$(T)/train_gpt: $(BUILD)/train_gpt.cu.o $(CPU_ONLY)
	$(call step,link) $(LINK)
$(T)/unit_test: $(OP_TESTS) $(call objects,dev/tests/unit) $(CPU_ONLY)
	$(call step,link) $(LINK) -lgtest_main $(GTEST)
$(T)/engine_test: $(ENGINE_TESTS) $(CPU_ONLY)
	$(call step,link) $(LINK) $(GTEST)
$(T)/process_test: $(call objects,dev/tests/process) $(CPU_ONLY)
	$(call step,link) $(LINK) -lgtest_main $(GTEST)
$(T)/faults.so: dev/tests/process/faults.cpp
	$(call step,compile) $(CXX) -std=c++20 $(WARNINGS) -shared -fPIC $< -o $@ -ldl
# A machine without AMX tests its instructions on a stand-in, which needs x86 with FMA.
AMX_STAND_IN := $(if $(shell grep -s -m 1 '^flags.* fma ' /proc/cpuinfo),$(T)/amx_stand_in.so)
$(T)/amx_stand_in.so: dev/emulator/amx/stand_in.cpp
	$(call step,compile) $(CXX) -std=c++20 $(WARNINGS) -O3 -mfma -ffp-contract=off -shared -fPIC $< -o $@ -ldl

RACE_GROUPS := kernels/cpu src/fsdp src/comm src/train
$(eval $(call variant_rule,tsan,-O1 -g1 -fsanitize=thread))
$(T)/engine_test_tsan: $(call variant,tsan,$(RACE_GROUPS)) $(ENGINE_TESTS) $(filter-out $(call objects,$(RACE_GROUPS)),$(CPU_ONLY))
	$(call step,link) $(LINK) $(GTEST) -fsanitize=thread

cpu-tests: $(BIN)/train_gpt $(BIN)/test_gpt $(BIN)/minimal $(addprefix $(T)/,train_gpt unit_test engine_test engine_test_tsan process_test faults.so) $(AMX_STAND_IN)

# ---- On the emulator: the unchanged CUDA backend, compiled by the host compiler, under UBSan. ----

UBSAN := -fsanitize=undefined -fno-sanitize-recover=all
# nvcc fuses multiplies and adds where it can, so the host compiler may too.
EMULATED_FLAGS := $(CUDA_FLAGS) -Wno-unknown-pragmas -ffp-contract=fast
PRELUDE := -include dev/emulator/prelude.h -fno-strict-aliasing
$(eval $(call variant_rule,ubsan,-O1 $(UBSAN)))
$(eval $(call variant_rule,emulated,$(UBSAN) $(EMULATED_FLAGS)))
$(call variant,emulated,kernels/cuda/kernels): EXTRA = -O3 $(PRELUDE)
$(call variant,emulated,src/backend): EXTRA = -O1
$(call variant,emulated,dev/tests/%): EXTRA = -O0 $(PRELUDE)

EMULATOR := $(call objects,dev/emulator)
$(EMULATOR): EXTRA = -O2 $(EMULATED_FLAGS)
EMULATED := $(call variant,emulated,kernels/cuda/kernels src/backend) $(EMULATOR)
LINK_EMULATED = $(LINK) $(UBSAN) -lboost_context -ldl

$(T)/emulated/train_gpt $(T)/emulated/test_gpt: $(T)/emulated/%: $(BUILD)/%.cu.o $(CORE) $(EMULATED)
	$(call step,link) $(LINK_EMULATED)
$(call objects,dev/tests/unit/cuda/device_test.cpp): EXTRA = -O0 $(CUDA_FLAGS)
$(T)/emulated/ops_test: $(CUDA_OP_TESTS) $(call objects,dev/tests/unit/cuda/device_test.cpp) \
                       $(call variant,ubsan,kernels/cpu) $(filter-out $(call objects,kernels/cpu),$(CORE)) $(EMULATED)
	$(call step,link) $(LINK_EMULATED) -lgtest_main $(GTEST)
$(T)/emulated/engine_test: $(ENGINE_TESTS) $(call objects,dev/tests/engine/gpu_shapes_test.cpp) $(CORE) $(EMULATED)
	$(call step,link) $(LINK_EMULATED) $(GTEST)
$(T)/emulated/emulator_test $(T)/emulated/nccl_test: $(T)/emulated/%: $(call variant,emulated,dev/tests/unit/emulator/%.cpp) $(EMULATOR)
	$(call step,link) $(LINK_EMULATED) -lgtest_main $(GTEST)

# ---- With the real cuDNN, on cards that are only described ----

$(call objects,dev/tests/unit/cudnn/plans_test.cpp): EXTRA = -O0 $(CUDA_FLAGS)
$(T)/cudnn_test: $(call objects,dev/tests/unit/cudnn/plans_test.cpp) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS) -lgtest_main $(GTEST)
DRIVER_STUB := $(firstword $(wildcard $(patsubst -L%,%/stubs/libcuda.so,$(filter -L%,$(CUDA_LIBS)))))
$(T)/driver/libcuda.so.1: dev/tests/unit/cudnn/driver_stand_in.sh
	$(call step,generate) $< $(DRIVER_STUB) | $(CXX) -x c++ -shared -fPIC - -o $@

# The frontend's headers take half a minute to compile, and are not among the packages that set-up installs.
$(call objects,dev/tests/unit/cudnn/frontend_test.cpp): EXTRA = -O0 $(CUDA_FLAGS) -DCUDNN_FRONTEND_SKIP_JSON_LIB \
  -isystem $(or $(FRONTEND),$(error Name the folder that holds cudnn_frontend.h: make test-frontend FRONTEND=FOLDER))
$(T)/cudnn_frontend_test: $(call objects,dev/tests/unit/cudnn/frontend_test.cpp) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS) -lnvrtc -lgtest_main $(GTEST)

PTX := $(BUILD)/kernels/cuda/kernels.ptx
$(PTX): $(BUILD)/%.ptx: $(BUILD)/%.o
	$(call step,ptx) $(NVCC_COMPILE) -arch=compute_90 -ptx

# The emulator needs the headers of CUDA, NCCL and cuDNN, though nothing else of theirs.
CAN_EMULATE := $(and $(call has,nccl),$(call has,cudnn))
CAN_PLAN_CUDNN := $(and $(call has,cudnn),$(DRIVER_STUB))
emulated-tests: $(if $(CAN_EMULATE),$(T)/process_test $(addprefix $(T)/emulated/,train_gpt test_gpt ops_test engine_test emulator_test nccl_test)) \
                $(if $(CAN_PLAN_CUDNN),$(T)/cudnn_test $(T)/driver/libcuda.so.1) $(if $(FOUND_NVCC),$(PTX))

RUN_TESTS = @LAUNCH='$(LAUNCH)' BUILD='$(BUILD)' BIN='$(BIN)' dev/tests/run.sh
EMULATED_SUITES := $(if $(CAN_PLAN_CUDNN),cudnn) $(if $(CAN_EMULATE),emulated,no-emulator) $(if $(FOUND_NVCC),ptx)
# The tests start thousands of ranks, and MPI's look at the PCI bus would be a third of each start.
test: export HWLOC_COMPONENTS ?= -linuxio,-pci
test-%: export HWLOC_COMPONENTS ?= -linuxio,-pci
# The README's run is long, and the process tests make it too.
test: TABLE_FLAGS = --without README.md
test: cpu-tests emulated-tests test-tutorial test-table
	$(RUN_TESTS) cpu $(EMULATED_SUITES)
test-quick: $(addprefix $(T)/,train_gpt unit_test engine_test process_test)
	$(RUN_TESTS) quick
test-cpu: cpu-tests
	$(RUN_TESTS) cpu
test-emulated: emulated-tests $(T)/train_gpt
	$(RUN_TESTS) $(EMULATED_SUITES)
test-cudnn: $(T)/cudnn_test $(T)/driver/libcuda.so.1
	$(RUN_TESTS) cudnn
test-frontend: $(T)/cudnn_frontend_test $(T)/driver/libcuda.so.1
	$(RUN_TESTS) frontend

# ---- For a real GPU: see dev/gpu_check.sh. ----

$(T)/gpu/ops_test: $(CUDA_OP_TESTS) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS) -lgtest_main $(GTEST)
$(T)/gpu/engine_test: $(ENGINE_TESTS) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS) $(GTEST)
gpu-tests: $(BIN)/train_gpt $(BIN)/test_gpt $(addprefix $(T)/gpu/,ops_test engine_test bench_ops)

# ---- Python ----

# PYTHON=... names one that has PyTorch already. Otherwise these targets make an environment of their own.
PYTHON ?= $(BUILD)/venv/torch/bin/python

# The environment's python is a link to the system's, and has that file's age. So another file records the install.
# It keeps only the package's libraries, since the tests are of the package in this checkout.
PYTHON_READY := $(if $(filter $(BUILD)/%,$(PYTHON)),$(BUILD)/venv/torch/installed)
$(BUILD)/venv/torch/installed: pyproject.toml
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet '.[test]'
	$(@D)/bin/python -m pip uninstall --quiet --yes train-gpt-tools
	touch $@

WITH_PYTHON = LAUNCH='$(LAUNCH)' TRAIN_GPT='$(abspath $(BIN)/train_gpt)' $(PYTHON)
# A test keeps about one core busy, so there is a worker for each. PyTorch's threads would only wait for each other.
test-torch: $(BIN)/train_gpt $(T)/faults.so $(PYTHON_READY)
	@$(PYTHON) -m compileall -q python dev/twin dev/bench
	OMP_NUM_THREADS=1 $(WITH_PYTHON) -m pytest -n logical --maxprocesses 4 --dist worksteal -q -rfEs -m 'not slow' $(ARGS)

# ---- libFuzzer on the readers of files: make fuzz ARGS=-max_total_time=600 ----

FUZZ_FLAGS := -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
$(BUILD)/fuzz/%.o: $$(call needs_of,$$*) $(BUILD)/sample_text.inc
	$(call step,fuzz) clang++ $(FUZZ_FLAGS) -I. -I$(BUILD) $(LIB_FLAGS) $(MPI_FLAGS) -MMD -MP -c $(AS_ONE_FILE) -o $@
FUZZED := src/storage src/housekeeping src/model src/fsdp
$(T)/fuzz_readers: $(call variant,fuzz,dev/tests/fuzz $(FUZZED)) $(filter-out $(call objects,$(FUZZED)),$(CPU_ONLY))
	$(call step,link) clang++ $(FUZZ_FLAGS) $^ -o $@ $(LIBS) $(MPI_LIBS)
fuzz: $(T)/fuzz_readers
	mkdir -p $(BUILD)/fuzz/corpus
	$< -max_total_time=60 -max_len=16384 -artifact_prefix=$(BUILD)/fuzz/ $(ARGS) $(BUILD)/fuzz/corpus
