"""What fast code is made with: Numba decorators, recycled memory, and uploads to a device."""
