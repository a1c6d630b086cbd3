"""The built-in layers. Each holds options and parameters for the functions in the same file of `nn.functional`."""
