#!/srv/busybox sh
# shellcheck shell=sh
# Stands in front of each of the volume plugin's tools. It kills the plugin the first time that it gets to each point.
tool=${0##*/}
words=$(for word; do case $word in open | close | luks* | token | --test-passphrase | --detach) printf -- '-%s' "$word" ;; esac; done)

kill_if_first_time() {
  header=$(/srv/busybox head -c 4 /dev/vde | /srv/busybox grep -c LUKS)
  mounted=$(/srv/busybox grep -c cloudtaser-shield /proc/mounts)
  mapped=$(/srv/busybox cat /sys/block/dm-*/dm/name 2>/dev/null | /srv/busybox grep -c cloudtaser)
  point=/srv/points/$1-$tool$words-header$header-mapped$mapped-mounted$mounted
  [ ! -e "$point" ] || return 0
  : >"$point"
  kill -KILL "$PPID"
  exit 1
}

kill_if_first_time before
"/$tool" "$@"
status=$?
kill_if_first_time after
exit $status
