#!/usr/bin/env bash
# Install whichever of the named programs is missing, through apt or Homebrew, saying so first.
set -euo pipefail
PATH="$PATH:/usr/sbin"

have() { command -v "$1" >/dev/null 2>&1; }

install() {
  local name=$1 apt_packages=$2 brew_packages=$3 as_root=""
  if have apt-get; then
    [ "$(id -u)" = 0 ] || as_root=sudo
    echo "$name is missing. Installing it with: $as_root apt-get install $apt_packages"
    $as_root apt-get update -qq
    # shellcheck disable=SC2086
    $as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends $apt_packages >/dev/null
  elif have brew; then
    echo "$name is missing. Installing it with: brew install $brew_packages"
    # shellcheck disable=SC2086
    brew install $brew_packages
  else
    echo "$name is missing, and so are apt and Homebrew. Install it, then try again." >&2
    exit 1
  fi
}

found() { compgen -G "$1" >/dev/null; }

while [ $# -gt 0 ]; do
  case $1 in
    venv)
      shift
      "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        { echo "Python 3.11 or newer is needed. Try: make PYTHON=python3.12" >&2; exit 1; }
      "$1" -c 'import ensurepip' 2>/dev/null || install "Python's venv" python3-venv python ;;
    redis) have redis-server || install Redis redis-server redis ;;
    postgres)
      have initdb || found "/usr/lib/postgresql/*/bin/initdb" ||
        found "/opt/homebrew/opt/postgresql*/bin/initdb" ||
        found "/usr/local/opt/postgresql*/bin/initdb" ||
        install PostgreSQL postgresql postgresql@17 ;;
    chromium)
      have chromium || have chromium-browser || have google-chrome ||
        [ -d "/Applications/Google Chrome.app" ] ||
        install Chromium chromium "--cask google-chrome" ;;
    mariadb)
      { have mariadbd && have mariadb_config && have pkg-config; } ||
        install MariaDB "mariadb-server libmariadb-dev pkg-config gcc python3-dev" "mariadb pkg-config" ;;
    patchelf) have patchelf || install patchelf patchelf patchelf ;;
    pgrep) have pgrep || install pgrep procps proctools ;;
    pgbouncer) have pgbouncer || install PgBouncer pgbouncer pgbouncer ;;
    *) echo "ensure.sh does not know $1" >&2; exit 2 ;;
  esac
  shift
done
