"""Holds what is particular to flash_attn."""
