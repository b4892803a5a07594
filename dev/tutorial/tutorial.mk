# make worked-step     prints the step that docs/how-it-works.md works by hand
# make test-tutorial   checks that the page shows exactly those lines
# make local-clipping  shows what goes wrong if each rank clips by its own norm

.PHONY: worked-step test-tutorial local-clipping

$(call objects,dev/tutorial/worked_step.cpp dev/tutorial/local_clipping.cpp): EXTRA = -O0
$(T)/worked_step: $(call objects,dev/tutorial/worked_step.cpp) $(CPU_ONLY)
	$(call step,link) $(LINK)

worked-step: $(T)/worked_step
	@$(LAUNCH) -np 2 $<

test-tutorial: $(T)/worked_step
	@dev/tests/process/tutorial_test.sh $(LAUNCH) -np 2 $<

$(T)/gpu/local_clipping: $(call objects,dev/tutorial/local_clipping.cpp) $(CORE) $(BACKEND)
	$(call step,link) $(LINK) $(CUDA_LIBS)
local-clipping: $(T)/gpu/local_clipping
	@$(LAUNCH) -np $(or $(RANKS),4) $< $(ARGS)
