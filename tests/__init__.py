import gc

# At Python's default, collecting takes a quarter of the time in which a process imports Lightning.
# It is set here, since the ranks and workers that tests start do not load conftest.py.
gc.set_threshold(50_000)
