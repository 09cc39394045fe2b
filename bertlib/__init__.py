"""Private machinery behind the top-level modules. Any release may change it."""
