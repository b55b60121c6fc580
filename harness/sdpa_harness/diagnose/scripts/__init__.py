"""The parts of a reproduction script.

A part is a small real function that needs only torch. Its positional parameters are the script's variables, and its
keyword parameters are filled in from the case. `quoting` turns it into lines of the script.
"""
