# make bundle    packs what dev/gpu_check.sh needs on a host without a network or MPI

.PHONY: bundle

PORTABLE := $(BUILD)/variants/portable

# nvcc's objects do not depend on the processor. If this build has them for every GPU, the bundle's
# build copies them from KERNELS_FROM instead of compiling them again.
CAN_SHARE_KERNELS := $(if $(subst x$(GPU_CODE_FOR_ALL),,x$(GPU_CODE)),,yes)
ifdef KERNELS_FROM
$(GPU_KERNELS): $(BUILD)/%: $(KERNELS_FROM)/%
	$(call step,copy) cp $< $@
endif

bundle: $(if $(CAN_SHARE_KERNELS),$(GPU_KERNELS))
	$(if $(filter MPICH,$(MPI_FAMILY)),,$(error A bundle needs MPICH, and this build has $(MPI_FAMILY). Make it on a system whose MPICH works, such as Debian 12; if that is this one, add MPIRUN=mpirun.mpich))
	$(MAKE) BUILD=$(PORTABLE) BIN=$(PORTABLE) CPU_ARCH=-march=x86-64-v3 CUDA_ARCH=all \
	  KERNELS_FROM=$(if $(CAN_SHARE_KERNELS),$(BUILD)) gpu-tests
	CXX='$(CXX)' dev/gpu/bundle.sh $(PORTABLE) $(BUILD)/bundle.tar.gz
