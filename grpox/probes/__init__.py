"""Small experiments that each show one failure of GRPO, and test whether a method cures it."""
