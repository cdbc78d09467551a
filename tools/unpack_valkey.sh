#!/usr/bin/env bash
# Unpack Valkey from Debian's backports into a folder, leaving the system and its Redis as they are.
set -euo pipefail
target=$1

command -v apt-get >/dev/null || exit 1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache

# shellcheck disable=SC2016
main=$(apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian' 'Component: main' | head -n 1)
[ -n "$main" ] || exit 1
echo "Trying to unpack Valkey from Debian into $target"
printf 'deb %s main\ndeb %s-backports main\n' "$main" "$main" >sources.list
private=(
  -qq -o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=-
  -o "Dir::State::lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)"
)
apt-get "${private[@]}" update
apt-get "${private[@]}" download valkey-server valkey-tools
for package in *.deb; do dpkg-deb --extract "$package" "$target"; done
