#!/usr/bin/env bash
# Runs one stage of the checks on a GPU, with no network. Each stage ends within 9 minutes.
#
#   benchmarks/gpu.sh STAGE
#
#   tests        the GPU tests
#   uses         ladder, ladder --gpus 2, and run under Nsight Systems
#   calibration  identical code, and a planted 5%
#   resnet       optimize on ResNet-50 at batch 256, beside the five classic rungs and an expert
#   mingpt       optimize on minGPT, beside an expert. MINGPT names a checkout of karpathy/minGPT
#   bert         amp's numerics, and optimize, on a BERT-base fine-tune
#   memory       optimize on a script that fills 80% of the memory, and on one that does not fit
#   report       the figures of the stages so far, against their targets
#
# Results go to $OUT/STAGE as they come (default: gpu-results). The log of a stage is $OUT/STAGE.log.
# PYTHON and NSYS name those programs, if they are not on PATH.
# Without a GPU, every stage runs at a small size. That rehearses the script, and measures nothing.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
stages=$here/gpu_stages
stage=${1:-}
case $stage in
  tests | uses | calibration | resnet | mingpt | bert | memory | report) ;;
  *) sed -n '2,/^set/s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
if [ "$stage" = mingpt ] && [ ! -f "${MINGPT:-}/mingpt/model.py" ]; then
  echo "Set MINGPT to a checkout of github.com/karpathy/minGPT." >&2 && exit 2
fi

python=${PYTHON:-python}
mkdir -p "${OUT:=gpu-results}" && OUT=$(cd "$OUT" && pwd)
[ "$stage" = report ] && exec "$python" "$stages/report.py" "$OUT"
out=$OUT/$stage
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 WANDB_MODE=disabled XDG_STATE_HOME=$work/state
unset PYTHONDONTWRITEBYTECODE
[ -n "${NSYS:-}" ] && PATH=$PATH:$(dirname "$NSYS")
: >"$OUT/$stage.log"

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  workload=(--data synthetic --batch-size 256) steps=100000 budget=300 rows=6
  ladder=() scale=full
else
  echo "No GPU: this is a rehearsal at a small size." | tee -a "$OUT/$stage.log"
  workload=(--data synthetic --batch-size 8 --model convnet) steps=2000 budget=135 rows=1
  ladder=(--budget 20) scale=small
fi
export STAGE_SCALE=$scale
perfadvisor=("$python" -m perfadvisor)
script=(--allow-unprotected --)
failures=0

# run NAME SECONDS COMMAND...: runs a command for at most that long, and within the stage's time.
run() {
  local name=$1 limit=$2 began=$SECONDS code
  shift 2
  ((limit > 520 - SECONDS)) && limit=$((520 - SECONDS))
  if ((limit > 0)); then
    # perfadvisor saves what it has on SIGINT.
    timeout --signal INT --kill-after 10 "$limit" "$@" >"$out/$name.out" 2>&1
    code=$?
  else
    code=124 && echo "No time was left." >"$out/$name.out"
  fi
  echo "$code $((SECONDS - began))" >"$out/$name.exit"
  ((code == 0)) || failures=$((failures + 1))
  { echo "== $name: exit $code after $((SECONDS - began)) s" && tail -n 40 "$out/$name.out"; } |
    tee -a "$OUT/$stage.log"
}

cd "$work" || exit 1
case $stage in
  tests)
    cd "$here/.." || exit 1
    run tests 520 "$python" -m pytest -q -m gpu -p no:cacheprovider
    ;;
  uses)
    run ladder 170 "${perfadvisor[@]}" ladder "${workload[@]}" "${ladder[@]}" --json "$out/ladder.json"
    run two-ranks 220 "${perfadvisor[@]}" ladder --gpus 2 "${workload[@]}" "${ladder[@]}" \
      --json "$out/two-ranks.json"
    # The report stays in the temporary folder, since it holds environment variables.
    run nsys 90 nsys profile --output "$work/report" \
      "${perfadvisor[@]}" run --opt amp,nhwc "${workload[@]}" --steps 10
    run nsys-advice 40 "${perfadvisor[@]}" advise "$work/report.nsys-rep"
    ;;
  calibration)
    for scenario in workload-switched workload-fresh; do
      run "$scenario" 250 "$python" "$here/calibration.py" record "$out" "$scenario" --most "$rows"
    done
    run report 15 "$python" "$here/calibration.py" report "$out"
    ;;
  resnet)
    classic=amp,nhwc,fused_sgd,set_to_none,cudnn_benchmark
    run classic 50 "${perfadvisor[@]}" run --opt $classic "${workload[@]}" --steps 50 \
      --json "$out/classic.json"
    run optimize 350 "${perfadvisor[@]}" optimize --opt all --total-steps $steps --budget $budget \
      "${workload[@]}" --json "$out/optimize.json"
    run expert 200 "$python" "$stages/expert.py" resnet "$out/expert.json"
    ;;
  mingpt)
    cp -r "$MINGPT/." . && "$python" "$stages/expert.py" text input.txt
    sizes=(--trainer.batch_size=64)
    [ $scale = small ] && sizes=(--trainer.batch_size=2 --trainer.num_workers=0 --model.model_type=gpt-nano)
    run optimize 350 "${perfadvisor[@]}" optimize --total-steps $steps --budget $budget \
      --json "$out/optimize.json" "${script[@]}" "$python" -m projects.chargpt.chargpt "${sizes[@]}"
    run expert 200 "$python" "$stages/expert.py" mingpt "$out/expert.json"
    ;;
  bert)
    cp "$stages/bert.py" .
    run amp 150 "${perfadvisor[@]}" ladder --no-measure --opt amp --json "$out/amp.json" \
      "${script[@]}" "$python" bert.py
    run optimize 350 "${perfadvisor[@]}" optimize --budget $budget --patch "$out/bert.patch" \
      --json "$out/optimize.json" "${script[@]}" "$python" bert.py
    ;;
  memory)
    cp "$stages/filling.py" .
    run full 240 "${perfadvisor[@]}" optimize --budget $((budget * 2 / 3)) --json "$out/full.json" \
      "${script[@]}" "$python" filling.py 0.8
    limit=$("$python" filling.py limit)
    run too-large 280 "${perfadvisor[@]}" optimize --max-memory "$limit" --json "$out/too-large.json" \
      "${script[@]}" "$python" filling.py 1.5
    ;;
esac
exit $((failures > 0))
