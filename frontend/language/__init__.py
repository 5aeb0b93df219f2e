"""The `.dsl` language."""
