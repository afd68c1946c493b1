# shellcheck shell=bash disable=SC2154
# Unpacking Debian's packages without installing them. Comes after common.sh, and after `work` names a scratch folder.

# Package lists of our own are fresh, and need no root.
apt_options=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/apt" -o "APT::Sandbox::User=$(id -un)"
    -o Debug::NoLocking=1 -o Acquire::Retries=3 -o Acquire::Languages=none)

fetch_lists() {
    mkdir -p "$work"/{lists/partial,apt/archives/partial}
    apt-get "${apt_options[@]}" update -qq
}

unpack() { # DIRECTORY PACKAGE...
    local into=$1 deb
    shift
    mkdir -p "$into" "$work/debs"
    (cd "$work/debs" && apt-get "${apt_options[@]}" download -qq "$@")
    for deb in "$work"/debs/*.deb; do dpkg -x "$deb" "$into"; done
    rm -r "$work/debs"
}
