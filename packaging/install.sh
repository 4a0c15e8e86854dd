#!/bin/sh
# Installs, upgrades or removes one of CloudTaser's systemd services. Run it as root, and see --help.
#
# It fetches the release's manifest and checks its Ed25519 signature with openssl. It then fetches two programs and
# checks their hashes. Only then does one of them run: cloudtaser-cli, which puts both under /opt, links them into
# /usr/local/bin, adds a user and a unit, and starts the service, or brings back the one that ran before.
set -eu

# SETTINGS
part='' url='' keys='' version='' allow_downgrade='' remove='' purge='' tenant='' port_key='' address='' listen=''
# END

usage() {
  echo "Options:
  --release-url URL|FOLDER  Where the release is. A folder needs no network.
  --version X.Y.Z           A release other than the newest.
  --allow-downgrade         Accept a release older than the installed one.
  --remove                  Remove the service. Its key and settings stay.
  --purge                   Remove it with its key and settings. The audit log stays."
  [ "$part" = port ] || echo "  --address HOST[:PORT]     Where Ports and clusters reach this relay.
  --listen IP:PORT          Its address, if not port 443 of every address.
  --tenant NAME --port-key KEY    A tenant, as \`cloudtaser-cli source bootstrap\` printed it."
}

fail() { printf 'install-%s.sh: %s\n' "$part" "$1" >&2 && exit 1; }
refuse() { fail "$1 Nothing was changed."; }

read_options() {
  while [ $# != 0 ]; do
    option=$1 && shift
    case $option in
      --*=*) value=${option#*=} option=${option%%=*}= ;;
      --release-url | --version | --tenant | --port-key | --address | --listen)
        [ $# != 0 ] || fail "$option needs a value."
        value=$1 option=$option= && shift ;;
    esac
    case $part$option in
      "$part"--release-url=) url=$value ;;
      "$part"--version=) version=$value ;;
      "$part"--allow-downgrade) allow_downgrade=yes ;;
      "$part"--remove) remove=yes ;;
      "$part"--purge) purge=yes ;;
      relay--tenant=) tenant=$value ;;
      relay--port-key=) port_key=$value ;;
      relay--address=) address=$value ;;
      relay--listen=) listen=$value ;;
      "$part"--help | "$part"-h) usage && exit ;;
      *) fail "${option%=} is not an option. See --help." ;;
    esac
  done
  case $version in *[!0-9.]* | .*) fail "--version takes a version such as 1.2.3." ;; esac
}

fetch() { # FILE_IN_RELEASE COPY MAX_BYTES
  case $url in
    https://* | http://*)
      curl --fail --silent --show-error --location --proto-redir =https --globoff --connect-timeout 20 \
        --speed-limit 1000 --speed-time 30 --max-filesize "$3" --output "$2" --url "${url%/}/$1" ;;
    *) cp -- "${url#file://}/$1" "$2" ;;
  esac || refuse "cannot get $1 from $url. Try again, or pass --release-url with a copy of the release's folder."
}

verify_manifest() {
  openssl pkeyutl -help 2>&1 | grep -q -e -rawin || refuse "checking the signature needs OpenSSL 3. Install it."
  fetch "${version:+$version/}manifest.txt" "$work/manifest" 1000000
  fetch "${version:+$version/}manifest.txt.sig" "$work/signature" 1000
  for key in $keys; do
    printf '%s\n' '-----BEGIN PUBLIC KEY-----' "$key" '-----END PUBLIC KEY-----' >"$work/key"
    if openssl pkeyutl -verify -pubin -inkey "$work/key" -rawin -in "$work/manifest" -sigfile "$work/signature" \
      >/dev/null 2>&1; then return; fi
  done
  refuse "the manifest's signature is wrong: the release is damaged, or signed by a key that this script does not have."
}

check_version() {
  offered=$(sed -n '1s/^# cloudtaser-manifest-1 \([0-9.]*\)$/\1/p' "$work/manifest")
  [ -n "$offered" ] || refuse "this script cannot read the manifest. Fetch the release's own."
  [ "${version:-$offered}" = "$offered" ] || refuse "$version was asked for, and the manifest is that of $offered."
  present=$(cat "$installed/version" 2>/dev/null || echo 0)
  newest=$(printf '%s\n' "$present" "$offered" | sort -t . -k 1,1n -k 2,2n -k 3,3n | tail -n 1)
  [ "$newest" = "$offered" ] || [ -n "$allow_downgrade" ] ||
    refuse "$offered is older than the installed $present. If that is intended, pass --allow-downgrade."
}

fetch_program() {
  file=$offered/$1-linux-$(uname -m)
  hash=$(awk -v file="$file" '$2 == file { print $1 }' "$work/manifest")
  [ -n "$hash" ] || refuse "the release has no $1 for $(uname -m)."
  fetch "$file" "$work/$1" 500000000
  [ "$(sha256sum <"$work/$1")" = "$hash  -" ] || refuse "$file does not have the hash in the signed manifest."
}

main() {
  read_options "$@"
  [ "$(id -u)" = 0 ] || refuse "it needs root. Run it with sudo."
  [ -d /run/systemd/system ] || refuse "systemd does not run this host."
  installed=/opt/cloudtaser-$part/current work='' verified=''
  set -- source apply-release "$part" "--release-url=$url" ${remove:+--remove} ${purge:+--purge} \
    ${tenant:+"--tenant=$tenant"} ${port_key:+"--port-key=$port_key"} \
    ${address:+"--address=$address"} ${listen:+"--listen=$listen"}
  if [ -n "$remove$purge" ] && [ -x "$installed/bin/cloudtaser-cli" ]; then exec "$installed/bin/cloudtaser-cli" "$@"; fi

  trap 'rm -rf -- "$work" "$verified"' EXIT
  trap 'exit 1' HUP INT TERM
  work=$(mktemp -d)
  verify_manifest
  check_version
  fetch_program "cloudtaser-$part"
  fetch_program cloudtaser-cli
  # The temporary folder may be noexec.
  mkdir -p /opt && verified=$(mktemp -d /opt/.cloudtaser.XXXXXX)
  install -m 755 -- "$work/cloudtaser-$part" "$work/cloudtaser-cli" "$verified"
  "$verified/cloudtaser-cli" "$@"
}

# In braces, so that a script that was cut off in transit does nothing.
{ main "$@"; exit; }
