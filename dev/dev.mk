# make test           everything that needs no GPU, Python library or network
# make test-quick     a minute of that, for use between edits
# make test-emulated  the part of that which runs the CUDA backend on dev/emulator
# make test-cudnn     the part of that which has the real cuDNN build our graphs
# make test-frontend FRONTEND=FOLDER   our cuDNN kernels against those of NVIDIA's frontend
# make test-torch     the PyTorch twin and the Python tools
# make test-bits      the same hashes from other compilers and processors: see dev/bits/bits.mk
# make lint, make format
# make bench, make bench-ops, make bench-store
# make fuzz
# dev/run_tests.sh says how each test program is started.

.PHONY: test test-quick test-cpu test-emulated test-cudnn test-frontend test-torch lint format bench bench-ops bench-store local-clipping fuzz cpu-tests emulated-tests gpu-tests

T := $(BUILD)/tests
GTEST := -lgtest
OP_TESTS := dev/tests/ops_test.cpp dev/tests/update_ops_test.cpp
CUDA_OP_TESTS := $(OP_TESTS) dev/tests/cuda_ops_test.cpp
ENGINE_TESTS := dev/tests/mpi_main.cpp dev/tests/engine_test.cpp dev/tests/same_bits_test.cpp dev/tests/packing_test.cpp
CPU_KERNELS := $(wildcard kernels/cpu/*.cpp)

# Test code is mostly GoogleTest's templates, and only the float64 reference in it needs to be fast.
$(BUILD)/dev/tests/%.o: EXTRA = -O0
$(call objects,dev/bench_ops.cpp dev/local_clipping.cpp): EXTRA = -O0
$(call objects,dev/tests/ops_test.cpp): EXTRA = -O1

# $(call variant,NAME,SOURCES): the objects of sources that are compiled again with other flags.
variant = $(patsubst %,$(BUILD)/$(1)/%.o,$(2))
define variant_rule
$(BUILD)/$(1)/%.o: % $(BUILD)/config.mk
	$$(call step,$(1)) $$(COMPILE) $(2)
endef

# ---- On the CPU. These leave CUDA out, which saves each process a sixth of a second. ----

$(eval $(call variant_rule,cpu-only,))
CPU_ONLY := $(CORE) $(call variant,cpu-only,$(BACKEND_SOURCE))

$(T)/train_gpt: $(BUILD)/train_gpt.cu.o $(CPU_ONLY)
	$(call step,link) $(LINK)
$(T)/unit_test: $(call objects,$(OP_TESTS) $(wildcard dev/tests/unit/*.cpp)) $(CPU_ONLY)
	$(call step,link) $(LINK) -lgtest_main $(GTEST)
$(T)/engine_test: $(call objects,$(ENGINE_TESTS)) $(CPU_ONLY)
	$(call step,link) $(LINK) $(GTEST)
$(T)/process_test: $(call objects,$(wildcard dev/tests/process/*.cpp)) $(CPU_ONLY)
	$(call step,link) $(LINK) -lgtest_main $(GTEST)
$(T)/faults.so: dev/tests/faults.cpp
	$(call step,compile) $(CXX) -std=c++20 $(WARNINGS) -shared -fPIC $< -o $@ -ldl

RACE_SOURCES := $(CPU_KERNELS) $(addprefix src/,fsdp/fsdp.cpp train/trainer.cpp comm/group.cpp comm/mpi_communicator.cpp)
$(eval $(call variant_rule,tsan,-O1 -g1 -fsanitize=thread))
$(T)/engine_test_tsan: $(call variant,tsan,$(RACE_SOURCES)) $(call objects,$(ENGINE_TESTS)) $(filter-out $(call objects,$(RACE_SOURCES)),$(CPU_ONLY))
	$(call step,link) $(LINK) $(GTEST) -fsanitize=thread

cpu-tests: $(BIN)/train_gpt $(BIN)/test_gpt $(addprefix $(T)/,train_gpt unit_test engine_test engine_test_tsan process_test faults.so)

# ---- On the emulator: the unchanged CUDA backend, compiled by the host compiler, under UBSan. ----

UBSAN := -fsanitize=undefined -fno-sanitize-recover=all
# nvcc fuses multiplies and adds where it can, so the host compiler may too.
EMULATED_FLAGS := $(CUDA_FLAGS) -Wno-unknown-pragmas -ffp-contract=fast
PRELUDE := -include dev/emulator/prelude.h -fno-strict-aliasing
$(eval $(call variant_rule,ubsan,-O1 $(UBSAN)))
$(eval $(call variant_rule,emulated,-O2 $(UBSAN) $(EMULATED_FLAGS) $$(if $$(filter %.cu dev/emulator/%,$$<),$(PRELUDE))))
$(BUILD)/dev/emulator/%.o: EXTRA = -O2 $(EMULATED_FLAGS)
$(call objects,dev/emulator/cudnn_interpret.cpp): EXTRA = -O3 $(EMULATED_FLAGS)

EMULATOR := $(call objects,$(filter-out %_test.cpp,$(wildcard dev/emulator/*.cpp)))
EMULATED := $(call variant,emulated,$(BACKEND_SOURCE) $(GPU_SOURCES) $(CUDNN_SOURCES) $(NCCL_SOURCES)) $(EMULATOR)
LINK_EMULATED = $(LINK) $(UBSAN) -lboost_context -ldl

$(T)/emulated/train_gpt $(T)/emulated/test_gpt: $(T)/emulated/%: $(BUILD)/%.cu.o $(CORE) $(EMULATED)
	$(call step,link) $(LINK_EMULATED)
$(T)/emulated/ops_test: $(call objects,$(CUDA_OP_TESTS) dev/tests/cuda_device_test.cpp) $(call variant,ubsan,$(CPU_KERNELS)) $(call variant,emulated,$(GPU_SOURCES) $(CUDNN_SOURCES)) $(EMULATOR)
	$(call step,link) $(LINK_EMULATED) -lgtest_main $(GTEST)
$(T)/emulated/engine_test: $(call objects,$(ENGINE_TESTS) dev/tests/gpu_shapes_test.cpp) $(CORE) $(EMULATED)
	$(call step,link) $(LINK_EMULATED) $(GTEST)
$(T)/emulated/emulator_test $(T)/emulated/nccl_test: $(T)/emulated/%: $(call variant,emulated,dev/emulator/%.cpp) $(EMULATOR)
	$(call step,link) $(LINK_EMULATED) -lgtest_main $(GTEST)

$(call objects,dev/tests/cudnn_test.cpp dev/tests/cuda_device_test.cpp): EXTRA = -O0 $(CUDA_FLAGS)
$(T)/cudnn_test: $(call objects,dev/tests/cudnn_test.cpp $(CUDNN_SOURCES) kernels/cuda/key_gradients.cu kernels/cuda/conversation_mask.cu)
	$(call step,link) $(LINK) $(CUDA_LIBS) -lgtest_main $(GTEST)
DRIVER_STUB := $(firstword $(wildcard $(patsubst -L%,%/stubs/libcuda.so,$(filter -L%,$(CUDA_LIBS)))))
$(T)/driver/libcuda.so.1: dev/tests/driver_stand_in.sh
	$(call step,generate) $< $(DRIVER_STUB) | $(CXX) -x c++ -shared -fPIC - -o $@

# The frontend's headers take half a minute to compile, and are not among the packages that set-up installs.
$(call objects,dev/tests/cudnn_frontend_test.cpp): EXTRA = -O0 $(CUDA_FLAGS) -DCUDNN_FRONTEND_SKIP_JSON_LIB \
  -isystem $(or $(FRONTEND),$(error Name the folder that holds cudnn_frontend.h: make test-frontend FRONTEND=FOLDER))
$(T)/cudnn_frontend_test: $(call objects,dev/tests/cudnn_frontend_test.cpp kernels/cuda/cudnn_plans.cpp)
	$(call step,link) $(LINK) $(CUDA_LIBS) -lnvrtc -lgtest_main $(GTEST)

PTX := $(patsubst %,$(BUILD)/%.ptx,$(filter %.cu,$(GPU_SOURCES)))
$(BUILD)/%.cu.ptx: %.cu $(BUILD)/%.cu.o
	$(call step,ptx) $(FOUND_NVCC) -std=c++20 -I. -O3 -ccbin $(firstword $(CXX)) -arch=compute_90 -ptx $< -o $@

# The emulator needs the headers of CUDA, NCCL and cuDNN, though nothing else of theirs.
CAN_EMULATE := $(and $(filter nccl,$(CUDA_PARTS)),$(filter cudnn,$(CUDA_PARTS)))
CAN_PLAN_CUDNN := $(and $(filter cudnn,$(CUDA_PARTS)),$(DRIVER_STUB))
emulated-tests: $(if $(CAN_EMULATE),$(T)/process_test $(addprefix $(T)/emulated/,train_gpt test_gpt ops_test engine_test emulator_test nccl_test)) \
                $(if $(CAN_PLAN_CUDNN),$(T)/cudnn_test $(T)/driver/libcuda.so.1) $(if $(FOUND_NVCC),$(PTX))

RUN_TESTS = @LAUNCH='$(LAUNCH)' BUILD='$(BUILD)' BIN='$(BIN)' dev/run_tests.sh
EMULATED_SUITES := $(if $(CAN_EMULATE),emulated,no-emulator) $(if $(CAN_PLAN_CUDNN),cudnn) $(if $(FOUND_NVCC),ptx)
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

$(T)/gpu/ops_test: $(call objects,$(CUDA_OP_TESTS)) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS) -lgtest_main $(GTEST)
$(T)/gpu/engine_test: $(call objects,$(ENGINE_TESTS)) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS) $(GTEST)
$(T)/gpu/bench_ops $(T)/gpu/local_clipping: $(T)/gpu/%: $(BUILD)/dev/%.cpp.o $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS)
gpu-tests: $(BIN)/train_gpt $(BIN)/test_gpt $(addprefix $(T)/gpu/,ops_test engine_test bench_ops)

# ---- Python ----

# PYTHON=... names one that has PyTorch already. Otherwise these targets make an environment of their own.
PYTHON ?= $(BUILD)/venv/torch/bin/python
LINT_TOOLS := $(BUILD)/venv/lint/bin

# The environment's python is a link to the system's, and has that file's age. So another file records the install.
# It keeps only the package's libraries, since the tests are of the package in this checkout.
PYTHON_READY := $(if $(filter $(BUILD)/%,$(PYTHON)),$(BUILD)/venv/torch/installed)
$(BUILD)/venv/torch/installed: pyproject.toml
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet '.[test]'
	$(@D)/bin/python -m pip uninstall --quiet --yes train-gpt-tools
	touch $@
$(LINT_TOOLS)/ruff:
	python3 -m venv $(BUILD)/venv/lint
	$(@D)/pip install --quiet --disable-pip-version-check ruff==0.17.8 mypy==2.5.0

WITH_PYTHON = LAUNCH='$(LAUNCH)' TRAIN_GPT='$(abspath $(BIN)/train_gpt)' $(PYTHON)
# A test keeps about one core busy, so there is a worker for each. PyTorch's threads would only wait for each other.
test-torch: $(BIN)/train_gpt $(PYTHON_READY)
	OMP_NUM_THREADS=1 $(WITH_PYTHON) -m pytest -n logical --maxprocesses 4 --dist worksteal -q -rfEs -m 'not slow' $(ARGS)
bench: $(BIN)/train_gpt $(PYTHON_READY)
	$(WITH_PYTHON) dev/twin/bench.py $(ARGS)
bench-ops: $(T)/gpu/bench_ops
	@$< $(ARGS)
bench-store: $(T)/train_gpt $(PYTHON_READY)
	@LAUNCH='$(LAUNCH)' TRAIN_GPT=$< dev/bench_store.sh
	@LAUNCH='$(LAUNCH)' TRAIN_GPT=$< $(PYTHON) dev/twin/saves.py
local-clipping: $(T)/gpu/local_clipping
	@$(LAUNCH) -np $(or $(RANKS),4) $< $(ARGS)

# ---- Linters ----

CPP_FILES = train_gpt.cu test_gpt.cu $(shell find src kernels dev -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SHELL_FILES = .ci/run $(shell find scripts dev -name '*.sh')
PYTHON_SOURCES = $(shell find python data scripts dev -name '*.py' -not -path 'dev/python/*')

format: $(LINT_TOOLS)/ruff
	@clang-format-14 -i $(CPP_FILES)
	$(LINT_TOOLS)/ruff format --quiet .

lint: $(LINT_TOOLS)/ruff $(BUILD)/sample_text.inc
	@clang-format-14 --dry-run -Werror $(CPP_FILES)
	dev/check_includes.sh
	shellcheck -x $(SHELL_FILES)
	$(LINT_TOOLS)/ruff check --quiet .
	$(LINT_TOOLS)/ruff format --quiet --check .
	@$(LINT_TOOLS)/mypy $(PYTHON_SOURCES)
	BUILD='$(BUILD)' HAS='$(CUDA_PARTS)' dev/tidy.sh -std=c++20 -I. -I$(BUILD) $(LIB_FLAGS) $(MPI_FLAGS) $(CUDA_FLAGS) $(WARNINGS) \
	  -fopenmp-simd -Wno-deprecated-declarations

# ---- libFuzzer on the readers of files: make fuzz ARGS=-max_total_time=600 ----

FUZZ_SOURCES := dev/fuzz_readers.cpp $(addprefix src/,base/file.cpp base/json.cpp base/words.cpp config/sizes.cpp fsdp/layout.cpp model/gpt2.cpp model/llama.cpp data/corpus.cpp data/token_header.cpp \
                  data/text.cpp data/vocabulary.cpp store/safetensors.cpp store/manifest.cpp store/hugging_face_config.cpp \
                  store/hugging_face_import.cpp cli/flags.cpp)
FUZZ_FLAGS := -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
$(BUILD)/fuzz/%.o: % $(BUILD)/sample_text.inc
	$(call step,fuzz) clang++ $(FUZZ_FLAGS) -I. -I$(BUILD) $(LIB_FLAGS) $(MPI_FLAGS) -MMD -MP -c $< -o $@
$(T)/fuzz_readers: $(call variant,fuzz,$(FUZZ_SOURCES))
	$(call step,link) clang++ $(FUZZ_FLAGS) $^ -o $@
fuzz: $(T)/fuzz_readers
	mkdir -p $(BUILD)/fuzz/corpus
	$< -max_total_time=60 -max_len=16384 -artifact_prefix=$(BUILD)/fuzz/ $(ARGS) $(BUILD)/fuzz/corpus

include dev/bits/bits.mk
