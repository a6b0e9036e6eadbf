#!/usr/bin/env bash
# Runs sharded_training.py over a wire of each of three rates, and passes its arguments on.
#
# The wire is the loopback of a new network namespace, so nothing else is slowed. Both directions
# share its rate. This needs Linux, iproute2 and root.
exec unshare --net sh -c 'ip link set lo up && exec "$@"' sh \
    python "$(dirname "$0")/sharded_training.py" --rates 1gbit,2500mbit,10gbit "$@"
