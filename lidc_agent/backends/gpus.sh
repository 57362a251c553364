# Holds a job to the GPUs that Slurm or the local backend has named in its environment. It runs on the job's node,
# before any sandbox or setup line, and needs only a POSIX shell.
#
#     sh -c SCRIPT NAME MECHANISM COVER COMMAND...
#
# COVER is the start of an Apptainer mount whose source is an empty file.
mechanism=$1 cover=$2
shift 2
newline='
'

# One `minor/UUID/bus` for each NVIDIA GPU, in PCI order. Like CUDA, skip those that a cgroup denies us: where Slurm
# constrains devices, it numbers the job's GPUs from 0.
cards=
for information in /proc/driver/nvidia/gpus/*/information; do
    [ -r "$information" ] || continue
    minor= uuid= excluded= bus=${information%/*}
    while read -r first second value; do
        case "$first $second" in
        'Device Minor:') minor=$value ;;
        # The driver shows question marks until the GPU has been used.
        'GPU UUID:') case $value in *'?'*) ;; *) uuid=$value ;; esac ;;
        'GPU Excluded:') excluded=$value ;;
        esac
    done <"$information"
    if [ "$excluded" != Yes ] && [ -r "/dev/nvidia$minor" ]; then
        cards="$cards $minor/$uuid/${bus##*/}"
    fi
done

# Sets `own` to the cards that CUDA_VISIBLE_DEVICES names. Fails if it names anything else.
find_own() {
    own= rest=$CUDA_VISIBLE_DEVICES,
    while [ -n "$rest" ]; do
        name=${rest%%,*} rest=${rest#*,} index=0 found=
        for card in $cards; do
            case $name in
            "$index") found=$card ;;
            GPU-*) case $card in */"$name"*) found=$card ;; esac ;;
            esac
            index=$((index + 1))
        done
        [ -n "$found" ] || return
        own="$own $found"
    done
}

# An index would mean another GPU once some are hidden. A UUID is right however the driver counts.
rename_own() {
    uuids= indexes= index=0 has_uuids=1
    for card in $own; do
        uuid=${card#*/} && uuid=${uuid%/*}
        [ -n "$uuid" ] || has_uuids=
        uuids=$uuids,$uuid indexes=$indexes,$index index=$((index + 1))
    done
    if [ -n "$has_uuids" ]; then CUDA_VISIBLE_DEVICES=${uuids#,}; else CUDA_VISIBLE_DEVICES=${indexes#,}; fi
}

own=$cards
files='/dev/nvidiactl /dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia-modeset /dev/nvidia-caps'
case $mechanism,${cards:+nvidia},${CUDA_VISIBLE_DEVICES-unset} in
# Nothing says which device file is the job's, so the variables are the only limit.
none,* | *,,* | *,unset | *,MIG-*) files="$files /dev/kfd /dev/dri /dev/dxg" ;;
*)
    if ! find_own; then
        echo "lidc: this node has no GPU '$name', which CUDA_VISIBLE_DEVICES names" >&2
        exit 1
    fi
    rename_own
    ;;
esac
for card in $own; do
    files="$files /dev/nvidia${card%%/*}"
    for drm in "/sys/bus/pci/devices/${card##*/}"/drm/*; do
        [ -e "$drm" ] && files="$files /dev/dri/${drm##*/}"
    done
done

# The shell that runs the setup lines evaluates LIDC_GPUS before and after them.
LIDC_GPUS=
pin() {
    case $2 in *"'"*) echo "lidc: $1 is not a list of GPUs" >&2 && exit 1 ;; esac
    LIDC_GPUS="$LIDC_GPUS export $1='$2';"
    [ "$mechanism" != apptainer ] || LIDC_GPUS="$LIDC_GPUS export APPTAINERENV_$1='$2';"
}
# Slurm and nvidia-smi count in this order. CUDA would put the fastest first.
pin CUDA_DEVICE_ORDER PCI_BUS_ID
for name in CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK; do
    if eval "value=\${$name-} && [ -n \"\${$name+set}\" ]"; then
        pin "$name" "$value"
    else
        LIDC_GPUS="$LIDC_GPUS unset $name APPTAINERENV_$name;"
    fi
done
export LIDC_GPUS

case $mechanism in
landlock) export LIDC_GPU_FILES="$files" ;;
bubblewrap)
    # Only the first such word is ours. A later one is an argument of the program.
    for word; do
        shift
        if [ "$word" = --own-gpus ] && [ -n "$files" ]; then
            for file in $files; do set -- "$@" --dev-bind-try "$file" "$file"; done
            files=
        else
            set -- "$@" "$word"
        fi
    done
    ;;
apptainer)
    # `--nv` brings every /dev/nvidiaN along, so the others are covered.
    mounts=
    for file in /dev/nvidia[0-9]*; do
        case "$files " in *" $file "*) ;; *) [ -e "$file" ] && mounts=$mounts$newline$cover$file ;; esac
    done
    if [ -z "$cards" ] && [ -e /dev/kfd ]; then
        LIDC_GPUS="$LIDC_GPUS export APPTAINER_ROCM=1;"
    elif [ -z "$cards" ] && [ -e /dev/dri ]; then
        mounts=$mounts${newline}type=bind,src=/dev/dri,dst=/dev/dri
    fi
    export LIDC_GPU_MOUNTS="${mounts#"$newline"}"
    ;;
esac
exec "$@"
