"""Adapts other libraries' attention to SDPA's signature with further keywords, or to that of packed requests.

Each module imports only torch, its library and the helpers here, so that copies can go beside a reproduction.
A function declines a call with NotImplementedError. It puts its side outputs, and the `kernel` that ran, in `report`.
"""
