# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# dev/gpu_check.sh, on a made-up card with a made-up bundle. It must notice each way in which a real one could go wrong.

mock nvidia-smi << 'END'
case $1 in
  -L) echo "GPU 0: Mock 9000" ;;
  --query-gpu=memory.free) echo 80000 ;;
  *) echo "Mock 9000, 580.1, 9.0, 81559 MiB" ;;
esac
END
# Without its site packages, Python has no PyTorch.
mock python3 <<< "exec '$(python3 -c 'import sys; print(sys.executable)')' -I -S \"\$@\""
mock mpirun << 'END'
exec "${@:3}"
END
# It fits micro-batches up to $FITS, and has the fault that $FAULT names.
mock train_gpt << 'END'
[[ $1 != --help && $1 != --version ]] || { echo "train_gpt with Llama"; exit; }
declare -A flag=([-z]=3 [-b]=1 [-t]=128)
for word; do [[ $word == -* ]] || flag[$name]=$word; name=$word; done
if ((flag[-b] <= ${FITS:-64})); then fits=true; else fits=false; fi
[[ $* != *--plan* ]] || { echo "{\"fits\":$fits}"; exit; }
echo "flags $*"
if ! $fits || [[ ${FAULT:-} == refusal ]]; then echo "train_gpt: no." && exit 2; fi
hash=abc last=5
case ${FAULT:-}:${flag[--device]}:${flag[-z]} in
  hang:*) touch "$STARTED"; sleep 60 ;;
  random:*) hash=$$ ;;
  random-if-large:*) ((flag[-b] * flag[-t] < 8192)) || hash=$$ ;;
  no-hash:*) hash="" ;;
  stage:*:0 | load:cpu:*) hash=def ;;
  drift:cuda:*) last=5.2 ;;
  packed-drift:cuda:*) [[ ${flag[-i]} != *packed* ]] || last=4.8 ;;
  not-finite:cuda:*) last=null ;;
  stuck:*) last=10 ;;
  native:*) [[ ${flag[--reduce]} != native ]] || last=5.1 ;;
  resume:*) [[ $* != *--resume* ]] || hash=def ;;
esac
printf '%s\n' "device    Mock 9000, cuDNN attention" "libraries cuDNN 9.99"
mkdir -p "${flag[-o]}"
step='"event":"step","seconds":1,"tokens_per_second":400000,"mfu":0.325'
printf '{%s}\n' '"event":"start","parameters":1000,"settings":{"layers":10,"width":25,"seq_len":1024}' \
  "$step,\"loss\":10" "$step,\"loss\":$last" "\"event\":\"end\",\"weights_hash\":\"$hash\"" > "${flag[-o]}/metrics.jsonl"
END
mock bench_ops << 'END'
[[ ${FAULT:-} == no-table ]] || printf '%s\n' "matmul 1000 GFLOP/s" "linear  1.00  0.90  90%"
END
mock ops_test << 'END'
[[ ${FAULT:-} != overflow ]] || ((${LONG_SEQ_LEN:-0} ** 2 < 2 ** 32)) || exit 1
[[ -z ${OWN_ATTENTION:-} ]] || { echo "our own kernel is wrong"; exit 1; }
echo "[  PASSED  ] 9 tests."
END
mock engine_test <<< 'echo "[  PASSED  ] 0 tests."'
ln -s bin bundle && tar -czhf bundle.tar.gz bundle
echo "some text" > play.txt
export OUT=$here/out STARTED=$here/started

gpu_check=("$sources/dev/gpu_check.sh" --bundle bundle.tar.gz)
check() { run "${gpu_check[@]}" --only "$@"; }

check 'speed|per operation|hash|CPU|stage 3|Llama|resume' --text play.txt
expect "our speed and the table come before everything else" 0 '^== our speed.*-b 64: 400,000 tokens/s, 32.5% MFU.*linear +1.00.*== two runs.*== speed'
run cat out/summary.txt
# 400,000 tokens/s x 6 x (1000 + 10 x 25 x 1024) operations a token is 61.7% of 1000 GFLOP/s.
expect "the report has the card, the libraries and the figures" 0 '1 x Mock 9000, driver 580.1, compute capability 9.0' \
  'libraries cuDNN 9.99' 'llama:1b -t 2048 -b 4: 400,000' 'llama:8b -t 2048 -b 4 --lora-rank 16: 400,000' \
  'packed speed +ok .*llama:1b -t 2048 -b 4: 400,000' 'matmul rate is 61.7%' 'text +play.txt' '!FAILED'
run tar -xzOf out/all.tar.gz gpu_check/{summary.txt,our_speed.log,first.jsonl,nvidia-smi.txt}
expect "the archive has the report, the logs and the metrics" 0 "flags .*-i [^ ]*/play.txt .*-b 64 -d 65536" '"weights_hash"'

FITS=8 check 'our speed|per operation'
expect "a smaller card gets the largest size that fits" 0 'our speed +ok .*-b 8: 400,000'
FITS=0 check 'Llama speed'
expect "a model that cannot fit is skipped, with the reason" 0 'skipped .*too little free memory'

for case in "random:two runs" "no-hash:two runs" "stage:stage 3" "stage:Llama, same" "stage:LoRA, same" "drift:loss follows" \
  "not-finite:loss follows" "stuck:loss follows" "load:checkpoint" "native:stage 3" "resume:resume" \
  "stage:packed, bits" "packed-drift:packed, bits" "overflow:values, long" "refusal:our speed" "no-table:time per"; do
  FAULT=${case%:*} check "${case#*:}"
  expect "the fault '${case%:*}' fails the part '${case#*:}'" 1 "${case#*:}[^:]* FAILED"
done
FAULT=random-if-large check 'hash|Llama at'
expect "a fault that small batches hide fails the parts at full size" 1 'two runs, one hash +ok' \
  'one hash at full size +FAILED .*-b 64' 'long sequences +FAILED .*-t 32768' 'Llama at full size +FAILED'
check '^operations|engine'
expect "a failure of our own attention is shown" 1 'operations +FAILED .*our own kernel is wrong'
expect "a filter that matches no test fails" 1 'engine +FAILED .*no test ran'
check 'twin|^speed'
expect "without PyTorch, its parts say that they are skipped" 0 'twin +skipped .*no PyTorch' 'speed +skipped .*no PyTorch'
mock failing-python << 'END'
[[ $1 == -c ]]
END
PYTHON=failing-python check 'twin|^speed'
expect "with it, they can fail" 1 'twin +FAILED' 'speed +FAILED'

FAULT=hang check 'our speed|two runs' --seconds 2
expect "at the deadline, the report still comes" 1 'our speed +UNFINISHED .*out of time' 'two runs, one hash +UNFINISHED' all.tar.gz
rm -rf out started
FAULT=hang "${gpu_check[@]}" > /dev/null 2>&1 &
while [[ ! -f started ]] && kill -0 $!; do sleep 0.1; done
kill $! && wait $!
run tar -xzOf out/all.tar.gz gpu_check/summary.txt
expect "after a signal too" 0 'Mock 9000' 'stopped by a signal'

check 'no such part'
expect "a name that matches no part is refused" 2 'matches no part'
check speed --text missing.txt
expect "a missing text is refused" 2 'there is no file missing.txt'
