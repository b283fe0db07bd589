"""From raw rows to labelled answers. It joins `nn` and `data`, which do not import each other."""
