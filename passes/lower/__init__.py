"""From any op to those that are one kernel."""
