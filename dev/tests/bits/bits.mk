# make test-table   this build gives the hashes in dev/tests/bits/table.txt and in the docs. It is part of make test.
# make test-bits    so do g++ and clang with each of this machine's instruction sets, and aarch64 under qemu
# make renew-bits   writes those hashes anew. A new reference run downloads TinyShakespeare, unless TEXT names a copy.
# The last two need x86-64 Linux with AVX2.

.PHONY: test-table test-bits renew-bits

B := $(BUILD)/bits
CPU_HAS := $(shell grep -s -m 1 '^flags' /proc/cpuinfo)
X86_SETS := sse2 $(if $(filter avx2,$(CPU_HAS)),avx2) $(if $(filter avx512vl,$(CPU_HAS)),avx512)
ARCH_sse2 := -march=x86-64
ARCH_avx2 := -march=x86-64-v3
ARCH_avx512 := -march=x86-64-v4 -mprefer-vector-width=512

# The builds for x86 are given the worst flags that a user might add, which the Makefile has to override.
RECKLESS := -Ofast -ffast-math -ffp-contract=fast -fassociative-math -freciprocal-math -funsigned-char

# These builds compile all but the kernels as two files. What does not compute on floats is not optimised.
FILES.floats := $(call cpp_in,src/model src/fsdp) src/train/trainer.cpp
FILES.plumbing := $(filter-out $(FILES.floats),$(call cpp_in,$(wildcard src/*))) $(CHOICE) $(CPU_CHECK) train_gpt.cu

# $(call built_with,FOLDER,COMPILER,CPU_FLAGS,CXXFLAGS): how the files in that folder of $(B) are made.
define built_with
$(B)/$(1)/%: private override CXX = $(2)
$(B)/$(1)/%: private override CPU_FLAGS = $(3)
$(B)/$(1)/%: private override CXXFLAGS = $(4) -w
$(B)/$(1)/%.o: $$$$(call needs_of,$$$$*) $(BUILD)/config.mk
	$$(call step,$(1)) $$(COMPILE)
$(B)/$(1)/plumbing.o: private EXTRA = -O0
$(B)/$(1)/plumbing.o: $(BUILD)/sample_text.inc
endef

# $(call x86_build,COMPILER,SET,OBJECTS): each instruction set has its own kernels, and shares the other objects.
define x86_build
$(call built_with,$(1)-$(2),$(1),$(ARCH_$(2)),$(RECKLESS))
$(B)/$(1)-$(2)/train_gpt: $(B)/$(1)-$(2)/kernels/cpu.o $(3)
	$$(call step,link) $$(LINK)
endef
MADE_AS_USUAL := $(filter-out $(call objects,kernels/cpu),$(BUILD)/train_gpt.cu.o $(CPU_ONLY))
MADE_BY_CLANG := $(call variant,bits/clang++-avx2,plumbing floats)
$(foreach set,$(X86_SETS),$(eval $(call x86_build,g++,$(set),$(MADE_AS_USUAL))))
$(foreach set,$(X86_SETS),$(eval $(call x86_build,clang++,$(set),$(MADE_BY_CLANG))))

$(eval $(call built_with,aarch64,aarch64-linux-gnu-g++,-march=armv8-a,-O3 -Wno-psabi))
$(B)/aarch64/%: private override MPI_FLAGS = -isystem dev/tests/bits/one_rank
$(B)/aarch64/train_gpt: $(call variant,bits/aarch64,plumbing floats kernels/cpu)
	$(call step,link) $(CXX) -pthread $^ -o $@

TABLE = @LAUNCH='$(LAUNCH)' PYTHONPATH=python python3 -B dev/tests/bits/table.py
X86_BUILDS := $(foreach set,$(X86_SETS),$(B)/g++-$(set)/train_gpt $(B)/clang++-$(set)/train_gpt)

WITH_STAND_IN := $(addprefix --amx-stand-in ,$(AMX_STAND_IN))

test-table: $(T)/train_gpt | $(AMX_STAND_IN)
	$(TABLE) check $(WITH_STAND_IN) --docs $(TABLE_FLAGS) $<
test-bits: $(X86_BUILDS) $(B)/aarch64/train_gpt | $(AMX_STAND_IN)
	$(TABLE) check $(WITH_STAND_IN) $^
	@LAUNCH='$(LAUNCH)' dev/tests/bits/older_processor.sh $(B)/clang++-avx2/train_gpt
renew-bits: $(T)/train_gpt $(B)/g++-sse2/train_gpt
	$(TABLE) renew $^ $(if $(TEXT),--text '$(TEXT)')
