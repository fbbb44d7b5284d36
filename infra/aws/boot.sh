# shellcheck shell=bash
# The user data, for Amazon Linux 2023. plan.py puts the run's values above this line; none is secret.

seconds_until() { echo $(($1 - $(date +%s))); }

# First of all, so that it holds whatever hangs below. A shutdown terminates this instance.
minutes=$(($(seconds_until "$STOP_AT") / 60))
shutdown -h "+$((minutes > 0 ? minutes : 0))"

export AWS_DEFAULT_REGION AWS_PAGER=""
ROOT=${QEDFLOW_BOOT_ROOT:-}
WORK=$ROOT/var/lib/qedflow
PRIVATE=$ROOT/run/qedflow
LOG=$WORK/boot.log

say() { echo "$(date -u +%FT%TZ) $*"; }

# A new role takes a while to reach S3, and package mirrors fail now and then.
retry() {
    for _ in 1 2 3 4 5; do
        "$@" && return
        sleep 15
    done
    "$@"
}

send_log() { aws s3 cp --only-show-errors "$LOG" "$RUN_URL/boot.log"; }

# Runs a command, and has ended it by the given time. SIGINT lets the AWS CLI abort its upload.
# shellcheck disable=SC2329  # The trap leads here.
end_by() {
    seconds=$(($(seconds_until "$1") - 3))
    shift
    [ "$seconds" -gt 0 ] && timeout --signal INT --kill-after 2 "$seconds" "$@"
}

# The copy ends before the run's deadline. But a contest run exits 0 even if its last upload failed, and
# this disk is about to go, so a copy that is the only one may take until the hard stop.
# shellcheck disable=SC2329  # The trap leads here.
send_last_copy() {
    limit=$STOP_AT
    if [ ! -e "$WORK/output/state/uploaded" ]; then
        say "S3 may lack some of the run, so its copy is sent even after the deadline."
    elif [[ $(<"$WORK/output/state/run.json") =~ \"ends_at\":\ *([0-9]+) ]]; then
        limit=${BASH_REMATCH[1]}
    fi
    end_by "$limit" tar -czf "$WORK/last-copy.tar.gz" -C "$WORK" output
    until end_by "$limit" aws s3 cp --only-show-errors "$WORK/last-copy.tar.gz" \
        "$RUN_URL/last-copy-$STOP_AT.tar.gz"; do
        if [ "$(seconds_until "$limit")" -le 35 ]; then
            say "No time is left for the copy."
            return
        fi
        sleep 30
    done
}

# shellcheck disable=SC2329  # The trap calls it.
finish() {
    status=$?
    set +e
    say "Ended with status $status. Terminating."
    [ ! -e "$WORK/output/state/run.json" ] || send_last_copy
    jobs -p | xargs -r kill
    retry send_log
    shutdown -h now
}
trap finish EXIT
set -euo pipefail
umask 022
mkdir -p "$WORK/launch" "$WORK/output" "$PRIVATE/aws" "$ROOT/var/lib/cloud/scripts/per-boot"
chmod 700 "$PRIVATE"
exec >>"$LOG" 2>&1

# A reboot forgets the scheduled shutdown, and does not run user data again.
again=$ROOT/var/lib/cloud/scripts/per-boot/qedflow
[ -e "$again" ] || install -m 700 "$0" "$again"

# The container cannot reach the metadata service, so the host hands the role's credentials down.
refresh_credentials() {
    aws configure export-credentials --format process >"$PRIVATE/aws/next.json" &&
        mv "$PRIVATE/aws/next.json" "$PRIVATE/aws/credentials.json"
}
printf '[default]\ncredential_process = cat /run/aws/credentials.json\n' >"$PRIVATE/aws/config"
retry refresh_credentials
while sleep 60; do
    refresh_credentials || true
    send_log || true
done &

say "Setting up. Security modules: $(cat /sys/kernel/security/lsm 2>/dev/null || echo unknown)"
retry dnf install -y -q docker socat
systemctl start docker
retry aws s3 cp --only-show-errors --recursive "$RUN_URL/launch/" "$WORK/launch/"
mkdir -p "$WORK/launch/prompts" "$WORK/launch/papers"
tar -xzmf "$WORK/launch/folders.tar.gz" -C "$WORK/launch"

# The keys are read before the long steps, so that a missing one shows at once.
for name in $KEY_NAMES; do
    value=$(retry aws ssm get-parameter --name "$PARAMETERS/$name" --with-decryption \
        --query Parameter.Value --output text)
    printf '%s=%s\n' "$name" "$value"
done >"$PRIVATE/keys.env"

if ! docker container inspect qedflow >/dev/null 2>&1; then
    if [ -n "$IMAGE" ]; then
        retry docker pull --quiet "$IMAGE"
    else
        IMAGE=qedflow
        mkdir -p "$WORK/source"
        tar -xzmf "$WORK/launch/source.tar.gz" -C "$WORK/source"
        retry docker build --tag "$IMAGE" "$WORK/source"
    fi
    # On Docker's bridge, the metadata service is one hop too far.
    docker create --name qedflow --network bridge --env-file "$PRIVATE/keys.env" \
        --volume "$WORK/launch:/data/input:ro" --volume "$WORK/output:/data/output" \
        --volume "$PRIVATE/aws:/run/aws:ro" \
        --env AWS_CONFIG_FILE=/run/aws/config --env AWS_EC2_METADATA_DISABLED=true \
        --env "AWS_DEFAULT_REGION=$AWS_DEFAULT_REGION" --env QEDFLOW_CONFIG=/data/input/qedflow.toml \
        --env "_QEDFLOW_LATEST_END=$((STOP_AT - 900))" \
        --env "QEDFLOW_OUT=$RUN_URL/output" "$IMAGE" --work /data/output
fi

# The UI listens on the container's loopback, and Session Manager forwards to the host's.
cat >"$WORK/relay" <<RELAY
#!/bin/sh
exec nsenter --target "\$(docker inspect --format '{{.State.Pid}}' qedflow)" --net \\
    socat STDIO TCP:127.0.0.1:$UI_PORT
RELAY
chmod 700 "$WORK/relay"
socat "TCP-LISTEN:$UI_PORT,bind=127.0.0.1,fork,reuseaddr" "EXEC:$WORK/relay" &

early=$(seconds_until "$START_AT")
if [ "$early" -gt 0 ]; then
    say "Waiting $early seconds for the start."
    sleep "$early"
fi

# A run that crashes resumes. One that overruns gets SIGTERM, and time to upload before the hard stop.
outcome=1
for _ in 1 2 3 4 5; do
    left=$(($(seconds_until "$STOP_AT") - 900))
    [ "$left" -gt 0 ] || break
    say "Starting the run."
    outcome=0
    timeout --kill-after 300 "$left" docker start --attach qedflow || outcome=$?
    [ "$outcome" -ne 0 ] || break
    sleep 60
done
exit "$outcome"
