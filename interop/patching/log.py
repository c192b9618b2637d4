"""Warnings from patched modules, which meet the same cause on every step."""

import functools
import logging

warn_once = functools.cache(logging.getLogger("interop").warning)
