"""What `nn`, `data` and `train` all stand on. It imports none of them."""
