"""What differs between the compilers that run a plan: one module for each."""
