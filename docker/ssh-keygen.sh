#!/bin/sh
# The image's `ssh-keygen`. The real one refuses a user who has no name, so this lends one.
if id -un > /dev/null 2>&1; then exec /usr/bin/ssh-keygen "$@"; fi
users=$(mktemp) || exit
trap 'rm -f "$users"' EXIT
echo "toolkit:x:$(id -u):$(id -g)::/nonexistent:/bin/sh" > "$users"
LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD=$users NSS_WRAPPER_GROUP=/etc/group \
    /usr/bin/ssh-keygen "$@"
