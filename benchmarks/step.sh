#!/bin/sh
# The step beside the stock classes. Run it on an idle machine, in hvdac's environment.
#   benchmarks/step.sh STORE_44KHZ STORE_16KHZ [CASE...]
set -eu
full="dac-44khz --batch-size 4" wide=$1 narrow=$2
shift 2
[ $# -gt 0 ] || set -- fp32 bf16 compile recompute tiny ranks families

# shellcheck disable=SC2086
for case; do
    echo "== $case"
    case $case in
    fp32) hvdac benchmark $full --train "$wide" --set threads=2 --precision fp32 --json ;;
    bf16) hvdac benchmark $full --train "$wide" --set threads=2 --precision bf16 --json \
        --baseline stock --baseline autocast ;;
    compile) hvdac benchmark $full --train "$wide" --set threads=2 --precision bf16 --json \
        --baseline compile ;;
    recompute) for on in false true; do
        hvdac benchmark $full --train "$wide" --set threads=2 --precision fp32 --json \
            --set recompute=$on --baseline none
    done ;;
    tiny) for precision in fp32 bf16; do
        hvdac benchmark tiny --batch-size 8 --train "$narrow" --set threads=1 --json \
            --precision $precision --steps 30
    done ;;
    ranks) timeout 1800 horovodrun -np 2 hvdac benchmark $full --train "$wide" --set threads=1 \
        --precision fp32 --json ;;
    families) for preset in snac-24khz oobleck-44khz vae-16khz-causal; do
        hvdac benchmark $preset --batch-size 2 --set threads=2 --precision fp32 --json
    done ;;
    *) echo "There is no case $case." >&2; exit 2 ;;
    esac
done
