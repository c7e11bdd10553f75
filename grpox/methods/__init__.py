"""One short file per paper: the equations that only it uses, and its recipe."""
