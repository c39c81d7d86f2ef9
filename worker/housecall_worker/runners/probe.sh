# Prints what is visible inside the sandbox, as lines of "topic<TAB>text", for sandbox_checks.py
# to evaluate. It uses builtins, because its image has only bash, and Python if a GPU is checked.
shopt -s extglob nullglob
exec 2>/dev/null

print_value() { printf '%s\t%s\n' "$1" "$2"; }
print_file_lines() {
  local file line
  for file in "${@:2}"; do
    while read -r line; do print_value "$1" "$line"; done <"$file"
  done
}
print_paths() {
  local path
  for path in "${@:2}"; do print_value "$1" "$path"; done
}

print_file_lines marker /data/marker
read -r marker </data/marker && echo "$marker" >/output/marker
: >/data/written && print_value writable /data

print_value user "$EUID"
print_file_lines status /proc/self/status
print_file_lines interfaces /proc/net/dev
print_file_lines routes /proc/net/route
print_file_lines hosts /etc/hosts
print_file_lines mounts /proc/self/mounts
print_paths processes /proc/[0-9]*
[[ -p /dev/stdout ]] && print_value output pipe

# Under WSL2, /dev/dxg stands for every GPU. The sandbox may show a device that it cannot open.
gpus=()
for device in /dev/nvidia[0-9]* /dev/dxg /gpu/*; do [[ -r $device ]] && gpus+=("$device"); done
print_paths gpus "${gpus[@]}"
if [[ -e /python/check_cuda.py ]]; then
  PYTHONHOME=/python PYTHONPATH=/python python -S -X utf8 /python/check_cuda.py "${gpus[@]}" 2>&1
fi

cd /sys/fs/cgroup
print_file_lines memory memory.max memory/memory.limit_in_bytes
print_file_lines swap memory.swap.max
print_file_lines memory_and_swap memory/memory.memsw.limit_in_bytes
print_file_lines cpu cpu.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us
print_file_lines pids pids.max pids/pids.max
print_value user_processes "$(ulimit -Hu)"
print_value file_kb "$(ulimit -Hf)"
print_value core_kb "$(ulimit -Hc)"

for file in /proc/{vmstat,diskstats,interrupts,softirqs,pressure/*,sys/fs/*-nr} /sys/block/*/stat \
  /sys/class/net/!(lo)/statistics/tx_bytes; do
  read -r _ <"$file" && print_value counters "$file"
done
print_file_lines uptime /proc/uptime

print_value end ""
# The probe never exits, to test that the worker can remove a running container.
kill -STOP $$
