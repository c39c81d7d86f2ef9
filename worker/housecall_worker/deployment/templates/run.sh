#!/bin/sh
# Scores the tables in INPUT_DIRECTORY with this archive's model, in a container with no network.
# MODEL_CARD.md says how the tables must be cut. The script needs Docker and a POSIX shell.
set -eu
umask 077

fail() {
  echo "Error: $1" >&2
  exit 1
}

[ $# -eq 2 ] || fail "Usage: $0 INPUT_DIRECTORY OUTPUT_FILE"
input=$1
output=$2
archive=$(dirname -- "$0")
[ ! -e "$output" ] || fail "There is already a file at $output. Remove it, or choose another."
[ -w "$(dirname -- "$output")" ] || fail "The directory of $output is missing or not writable."
if [ -f "$input/person.csv" ]; then set -- "$input"; else set -- "$input"/batch-*; fi
for batch; do
  [ -f "$batch/person.csv" ] ||
    fail "$input has neither person.csv nor directories batch-N with one. See MODEL_CARD.md."
done

container=
work=$(mktemp -d)
clean_up() {
  [ -z "$container" ] || docker rm --force --volumes "$container" >/dev/null
  rm -rf -- "$work"
}
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

host_cpus=$(docker info --format '{{.NCPU}}')
limit_cpus() {
  echo $(($1 < host_cpus ? $1 : host_cpus))
}

remove_blank_lines() {
  awk '/[^ \t\r]/'
}
count_lines() {
  remove_blank_lines <"$1" | awk 'END { print NR }'
}

loaded=$(docker load --quiet --input "$archive/image.tar")
image=${loaded##* }
cp -- "$archive"/sandbox/* "$work"
chmod a+r "$work"/*

# Each batch gets a new container and a new copy of the model, so nothing carries over.
for batch; do
  rm -rf -- "$work/data"
  mkdir -m 755 "$work/data"
  for table in "$batch"/*.csv; do
    case ${table##*/} in
      goldstandard.csv | samples.csv | death.csv | data_dictionary.csv) ;;
      *) cp -- "$table" "$work/data" ;;
    esac
  done
  cp -- "$archive/data_dictionary.csv" "$work/data"
  chmod a+r "$work"/data/*

  container=$(docker create \
    @CREATE_ARGUMENTS@)
  for files in "$archive"/container-files/*.tar; do
    docker cp - "$container:/" <"$files" >/dev/null
  done
  # The container's output is patient data. It goes only to the standard error.
  docker start --attach "$container" >&2 || fail "The model failed on $batch."
  docker cp "$container:/output/predictions.csv" - >"$work/output.tar"
  tar -xOf "$work/output.tar" | remove_blank_lines >"$work/batch.csv"
  docker rm --volumes "$container" >/dev/null
  container=

  line_count=$(count_lines "$work/batch.csv")
  expected_line_count=$(count_lines "$batch/person.csv")
  [ "$line_count" -ge "$expected_line_count" ] ||
    fail "The model wrote fewer rows than $batch/person.csv has."
  header=$(head -n 1 "$work/batch.csv")
  [ -f "$work/scores.csv" ] || printf '%s\n' "$header" >"$work/scores.csv"
  # A model may write extra rows, and columns in any order. In a merged file, either could assign a
  # score to the wrong sample.
  if [ $# -gt 1 ]; then
    advice="The batches cannot be merged. Run this script on each batch directory separately."
    [ "$line_count" -eq "$expected_line_count" ] ||
      fail "The model wrote more rows than $batch/person.csv has. $advice"
    [ "$header" = "$(head -n 1 "$work/scores.csv")" ] ||
      fail "The model's header for $batch differs from its header for $1. $advice"
  fi
  tail -n +2 "$work/batch.csv" >>"$work/scores.csv"
done
cp -- "$work/scores.csv" "$output"
echo "The scores are in $output." >&2
