"""The fast forms of ops on the CPU, which `block-layout` emits and `select-algorithms` chooses among."""
