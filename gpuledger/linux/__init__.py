"""Linux's interfaces: /proc, cgroups, pidfds, prctl, file locks and systemd's notify protocol."""
