"""What stands between a user's call and a function: its export, xarray's labels and PyTorch's keywords."""
