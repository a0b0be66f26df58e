"""Training the tissue network. Only `module` and `fitting` import PyTorch."""
