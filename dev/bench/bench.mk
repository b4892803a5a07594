# make bench        train_gpt beside PyTorch and TRL. ARGS=--help lists the cases.
# make bench-ops    each operation beside its floor
# make bench-store  saving and resuming

.PHONY: bench bench-ops bench-store

$(call objects,dev/bench/ops.cpp): EXTRA = -O0
$(T)/gpu/bench_ops: $(call objects,dev/bench/ops.cpp) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS)

bench: $(BIN)/train_gpt $(PYTHON_READY)
	$(WITH_PYTHON) dev/bench/bench.py $(ARGS)
bench-ops: $(T)/gpu/bench_ops
	@$< $(ARGS)
bench-store: $(T)/train_gpt $(PYTHON_READY)
	@LAUNCH='$(LAUNCH)' TRAIN_GPT=$< dev/bench/store.sh
	@LAUNCH='$(LAUNCH)' TRAIN_GPT=$< $(PYTHON) dev/bench/saves.py
