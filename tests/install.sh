#!/usr/bin/env bash
# Installs lakerace outside the checkout, and runs the manual's quick start with each binary.
#
#   tests/install.sh FOLDER            from the tarball and the Debian package that packaging/build has put there
#   tests/install.sh --git [FLAG...]   the last commit, with `cargo install`; --debug --target-dir DIR saves time
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ "$1" = --git ]; then
  (cd "$work" && cargo install --locked --root git --git "file://$checkout" "${@:2}")
else
  mkdir "$work/tarball"
  tar -xzf "$1"/lakerace-*.tar.gz --strip-components=1 -C "$work/tarball"
  dpkg-deb --extract "$1"/lakerace_*.deb "$work/unpacked"
  mv "$work/unpacked/usr" "$work/deb"
  for root in tarball deb; do
    for file in bash-completion/completions/lakerace doc/lakerace/{LICENSE,THIRD-PARTY-LICENSES}; do
      test -s "$work/$root/share/$file"
    done
  done
fi

# The commands of that page's section on loading a file.
section=$(sed -n '/^## From a file/,/^## Keep/p' "$checkout/docs/quick-start.md")
quick_start=$(awk '/^```/ { inside = !inside; next } inside' <<<"$section")
for binary in "$work"/*/bin/lakerace; do
  root=$(dirname "$(dirname "$binary")")
  mkdir "$root/new"
  printed=$(cd "$root/new" && PATH="$root/bin:$PATH" bash -ec "$quick_start")
  [[ $printed == *7.50* ]]
  echo "$(basename "$root"): ok"
done
