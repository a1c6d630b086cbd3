"""Statistics, interpolation, calculus and polynomials, composed of the functions one folder up and in `arranging`."""
