"""Other libraries' attention, with SDPA's signature and further keywords, or with that of packed requests.

Each module imports only torch and its library, so that a copy can go beside a reproduction. A function declines a call
with NotImplementedError, and puts its side outputs, and the `kernel` that ran, in the dict `report`.
"""
