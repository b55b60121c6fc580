"""Adapts other libraries' attention to SDPA's signature with further keywords, or to that of packed requests.

Each module imports only torch and its library, so that a copy can go beside a reproduction. A function declines a call
with NotImplementedError, and puts its side outputs, and the `kernel` that ran, in the dict `report`.
"""
