"""The other ways to the functions: a tensor's methods and operators (`array_methods.py`), and NumPy's hooks."""
