#!/usr/bin/env bash
# Unpack the newest servers of Debian unstable into a folder, leaving the system as it is.
# Each program is then patched to use the C library and loader that were unpacked with it.
set -euo pipefail
target=$(realpath -m "$1")
packages=(mysql-server-core mysql-client-core postgresql-18 redis-server valkey-server)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache/archives/partial "$target"
touch status

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Component: main' | head -n 1)
[ -n "$mirror" ] || { echo "This needs Debian's apt." >&2; exit 1; }
echo "Unpacking ${packages[*]} from Debian unstable into $target"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >sources.list
private=(
  -qq -o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=-
  -o "Dir::State::lists=$work/lists" -o "Dir::State::status=$work/status"
  -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1
)
apt-get "${private[@]}" update
apt-get "${private[@]}" install -y --download-only --no-install-recommends "${packages[@]}" >/dev/null
for package in cache/archives/*.deb; do dpkg-deb --extract "$package" "$target"; done

loader=$(find "$target"/usr/lib/*-linux-gnu -maxdepth 1 -name 'ld-linux*' | head -n 1)
libraries="$(dirname "$loader"):$(dirname "$loader")/systemd:$target/usr/lib/mysql/private"
cd "$target/usr"
for program in bin/{redis,valkey}-server bin/mysql sbin/mysqld lib/postgresql/*/bin/{postgres,initdb,pg_basebackup}; do
  patchelf --force-rpath --set-rpath "$libraries" "$(realpath "$program")"
  patchelf --set-interpreter "$loader" "$(realpath "$program")"
done
touch "$target/ready"
