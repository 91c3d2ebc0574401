"""What the kernel says and does: /proc, cgroups, pidfds, locks and systemd's notify protocol."""
