"""The passes of the optimize stage make rewrites that help on any target."""
