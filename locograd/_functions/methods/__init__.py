"""A tensor's methods and operators (`array_methods.py`), its `backward` (`gradient_methods.py`), and NumPy's hooks."""
