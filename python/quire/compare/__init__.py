"""Times Quire beside other implementations of attention, in one run on this machine.

Run `python -m quire.compare --help`. Its flags and JSON are stable, and its modules are internal.
"""
