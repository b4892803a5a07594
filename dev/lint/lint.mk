# make lint      the order of includes, clang-format, clang-tidy, shellcheck, ruff and mypy
# make format

.PHONY: lint format

LINT_TOOLS := $(BUILD)/venv/lint/bin
$(LINT_TOOLS)/ruff:
	python3 -m venv $(BUILD)/venv/lint
	$(@D)/pip install --quiet --disable-pip-version-check ruff==0.17.8 mypy==2.5.0

CPP_FILES = train_gpt.cu test_gpt.cu minimal.cpp $(shell find src kernels dev -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SHELL_FILES = .ci/run $(shell find scripts dev -name '*.sh')
PYTHON_SOURCES = $(shell find python data scripts dev -name '*.py' -not -path 'dev/tests/python/*')

format: $(LINT_TOOLS)/ruff
	@clang-format-14 -i $(CPP_FILES)
	$(LINT_TOOLS)/ruff format --quiet .

lint: $(LINT_TOOLS)/ruff $(BUILD)/sample_text.inc
	@clang-format-14 --dry-run -Werror $(CPP_FILES)
	dev/lint/check_includes.sh
	shellcheck -x $(SHELL_FILES)
	$(LINT_TOOLS)/ruff check --quiet .
	$(LINT_TOOLS)/ruff format --quiet --check .
	@$(LINT_TOOLS)/mypy $(PYTHON_SOURCES)
	BUILD='$(BUILD)' HAS='$(CUDA_PARTS)' dev/lint/tidy.sh -std=c++20 -I. -I$(BUILD) $(LIB_FLAGS) $(MPI_FLAGS) $(CUDA_FLAGS) $(WARNINGS) \
	  -fopenmp-simd -Wno-deprecated-declarations
