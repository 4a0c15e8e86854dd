# shellcheck shell=sh disable=SC2154 # `target setup-nodes` puts the variables before these lines.
config=$folder/kubelet/config
programs=$folder/kubelet/bin

fail() {
  echo "cloudtaser: $*" >&2
  exit 1
}

# FILE MODE CONTENT. A file that is right keeps its time, by which `target validate` tells whether a restart is due.
write() {
  [ "$(cat "$1" 2>/dev/null)" != "$3" ] || return 0
  mkdir -p "${1%/*}"
  printf '%s\n' "$3" >"$1.new"
  chmod "$2" "$1.new"
  mv "$1.new" "$1"
}

# The last value of a flag in kubeadm's files, other than one of ours.
kubeadm_flag() {
  cat /var/lib/kubelet/kubeadm-flags.env "$environment" 2>/dev/null | grep -v '^ *#' |
    grep -o -e "--$1[= ][^ \"']*" | sed "s/^--$1.//" | tr -d '\r' | grep -v "^$folder/" | tail -n 1
}

# FILE... As a kubelet's metrics show the settings that it has read: each file comes after its length in eight bytes.
kubelets_hash() {
  for file; do
    length=$(wc -c <"$file")
    for bits in 56 48 40 32 24 16 8 0; do printf %b "\\0$(printf %o $((length >> bits & 255)))"; done
    cat "$file"
  done | sha256sum | cut -c 1-64
}

command -v sha256sum >/dev/null || fail "this node lacks sha256sum. Nothing was changed."
# An older kubelet would not start with these settings.
version=$({ kubelet --version || k3s --version || rke2 --version || :; } 2>/dev/null | sed -n '1s/.* v1\.\([0-9]*\).*/\1/p')
[ "${version:-34}" -ge 34 ] || fail "this node has Kubernetes 1.$version, and the provider needs 1.34. Nothing was changed."

case $platform in
kubeadm)
  environment=/etc/default/kubelet
  [ ! -e /etc/sysconfig/kubelet ] || environment=/etc/sysconfig/kubelet
  ! grep -qs '\\$' "$environment" || fail "$environment has a continued line. Join it, and run this again. Nothing was changed."
  usual_config=$(kubeadm_flag image-credential-provider-config)
  usual_programs=$(kubeadm_flag image-credential-provider-bin-dir)
  ;;
k3s | rke2)
  usual_config=/var/lib/rancher/credentialprovider/config.yaml
  usual_programs=/var/lib/rancher/credentialprovider/bin
  ;;
*) usual_config='' usual_programs='' ;;
esac
# An earlier run's links to another provider's settings would stop the kubelet without that provider's programs.
kept=$folder/kubelet/kept
[ -n "$other_config" ] || [ ! -e "$kept" ] || read -r other_config other_programs <"$kept"
if [ -z "$other_config" ] && [ -e "$usual_config" ] && [ -d "$usual_programs" ]; then
  other_config=$usual_config other_programs=$usual_programs
fi

# The kubelet takes one folder of programs, and one of settings. Ours joins the other provider's programs, and that
# one's settings are linked beside ours.
if [ -n "$other_config" ]; then
  [ -e "$other_config" ] || fail "$other_config does not exist. Nothing was changed."
  [ -d "$other_programs" ] || fail "$other_programs is no folder. Nothing was changed."
  programs=$other_programs
  mkdir -p "$config"
  write "$kept" 644 "$other_config $other_programs"
  rm -f "$config"/10-*
  for file in "$other_config" "$other_config"/*.json "$other_config"/*.yaml "$other_config"/*.yml; do
    [ ! -f "$file" ] || ln -s "$file" "$config/10-${file##*/}.yaml"
  done
fi

# The kubelet only starts if this exists. The node service brings the program behind it later.
write "$programs/cloudtaser" 755 "#!/bin/sh
exec $provider"
write "$config/$settings_file" 644 "$settings"
# By this, `target validate` tells a kubelet that still has another provider's flags.
hash=$(LC_ALL=C && kubelets_hash "$config"/*)
write "$folder/$hash_file" 644 "$hash"

flags="--image-credential-provider-config=$config --image-credential-provider-bin-dir=$programs${gate:+ $gate}"
case $platform in
kubeadm)
  own=$(sed -n 's/^KUBELET_EXTRA_ARGS=//p' "$environment" 2>/dev/null | tail -n 1 | tr -d '\r' | sed "s/^[\"']\(.*\)[\"'] *\$/\1/")
  case $own in
  *"$flags"*) ;;
  *) write "$environment" 644 "$(grep -sv '^KUBELET_EXTRA_ARGS=' "$environment" || :)
KUBELET_EXTRA_ARGS=\"${own:+$own }$flags\"" ;;
  esac
  echo "cloudtaser: a kubelet that runs already needs: systemctl restart kubelet" >&2
  ;;
k3s | rke2)
  write "/etc/rancher/$platform/config.yaml.d/50-cloudtaser.yaml" 600 "kubelet-arg+:
$(for flag in $flags; do echo "  - ${flag#--}"; done)"
  echo "cloudtaser: if $platform runs already, restart its service." >&2
  ;;
other)
  echo "cloudtaser: add these to the kubelet's flags, and restart it:" >&2
  echo "$flags"
  ;;
esac
