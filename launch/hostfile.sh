#!/usr/bin/env bash
# Run a pulse-train command on every host of a hostfile, through the deepspeed launcher.
#
#   launch/hostfile.sh HOSTFILE doctor --config run.yaml
#   launch/hostfile.sh HOSTFILE train --config run.yaml
#
# Ctrl-C, SIGTERM or SIGUSR1 saves and stops; the same command resumes. MASTER_ADDR and MASTER_PORT
# say where the ranks meet (default: the first host, port 29500). docs/clusters.md has the rest.
set -euo pipefail

refuse() {
    printf 'hostfile.sh: error: %s\n' "${1//[[:cntrl:]]/?}" >&2
    exit 2
}

(($# >= 2)) || refuse "usage: hostfile.sh HOSTFILE COMMAND [FLAG ...]"
# Given no such file, deepspeed would train on this host alone.
[[ -f $1 ]] || refuse "$1: no such hostfile. launch/hostfile.example shows one."
hostfile=$(realpath -- "$1")
shift

hosts=() number=0
while read -r line || [[ $line ]]; do
    ((++number))
    [[ $line && $line != \#* ]] || continue
    [[ $line =~ ^([[:alnum:]][[:alnum:]._@-]*)[[:space:]]+slots=[1-9] ]] ||
        refuse "$hostfile:$number: expected HOST slots=N, not: $line"
    hosts+=("${BASH_REMATCH[1]}")
done <"$hostfile"
((${#hosts[@]})) || refuse "$hostfile lists no host. launch/hostfile.example shows one."

type -P pdsh >/dev/null || refuse "deepspeed reaches the hosts with pdsh. Install it."
program=$(type -P pulse-train) || refuse "pulse-train is not on PATH. Activate its environment."

# pdsh expands %, and hands its words to a remote shell.
printf -v probe 'cd %q && ls %q >/dev/null' "$PWD" "$program"
pdsh -S -R ssh -w "$(IFS=,; echo "${hosts[*]}")" "${probe//\%/%%}" </dev/null ||
    refuse "Every host needs ssh without a password, the folder $PWD and $program."

# deepspeed reads this file at home and then in its working directory, which will not be ours. So
# it gets both in one, without the comments and empty lines that it cannot read.
env_file=$(mktemp)
trap 'rm -f "$env_file"' EXIT
name=${DS_ENV_FILE:-.deepspeed_env}
for file in ~/"$name" "$name"; do
    [[ ! -f $file ]] || awk '/^[^#]*=/ { gsub(/%/, "%%"); print }' <"$file"
done >"$env_file"

# deepspeed forwards PYTHON* and a few more, but NCCL* only from a host with a GPU. As with
# deepspeed, the files win. Secrets stay: command lines are public.
variables=()
for name in $(compgen -e); do
    case $name in
    *_TOKEN | *_KEY) ;;
    PATH | LD_LIBRARY_PATH | OMP_* | GOMP_* | GLOO_* | NCCL_* | FI_* | TORCH_* | PYTORCH_* | \
        HF_* | WANDB_* | PULSE_TRAIN_*)
        grep -q "^ *$name *=" "$env_file" || variables+=("$name=${!name}") ;;
    esac
done

pid_file=/tmp/pulse-train-$$-$RANDOM$RANDOM.pid
rank="cd $(printf %q "$PWD") && { ((RANK)) || echo \$\$ >$pid_file; } &&"
rank+=" exec env $(printf '%q ' "${variables[@]}" "$program" "$@")"
# deepspeed puts a word with a space between double quotes, and escapes only the quotes in it.
rank=$(sed -e 's/[\\$`]/\\&/g' -e 's/%/%%/g' <<<"$rank")

# It does not quote its working directory either, so it gets a plain one.
cd /
# In a session of its own, out of Ctrl-C's reach: it would give the ranks only 30 s to save, and
# end every other deepspeed job on the hosts.
DS_ENV_FILE=$env_file setsid deepspeed --hostfile "$hostfile" --force_multi --log_level warning \
    ${MASTER_ADDR:+--master_addr "$MASTER_ADDR"} --master_port "${MASTER_PORT:-29500}" \
    --no_python --no_local_rank bash -c "$rank" &
launcher=$!

# shellcheck disable=SC2317  # The traps call these two.
hang_up() { kill -KILL -- "-$launcher" 2>/dev/null || true; }
# shellcheck disable=SC2317
stop() {
    echo "Saving after this step. Ctrl-C again leaves without waiting for that." >&2 || true
    trap hang_up INT TERM
    ssh -n "${hosts[0]}" "xargs kill -TERM <$pid_file" || hang_up
}
trap stop INT TERM USR1 HUP

# A trap interrupts wait. Once the launcher has gone, wait gives its status.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher" || true; done
status=0
wait "$launcher" || status=$?
ssh -n "${hosts[0]}" "rm -f $pid_file" || true
exit "$status"
